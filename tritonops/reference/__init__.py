"""Plain PyTorch equivalents of the kernels, which serve CPU tensors. Internal."""
