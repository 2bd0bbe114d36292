"""Triton kernels for convolutional networks, as PyTorch ops with autograd."""
