"""Index arithmetic, loads, stores and scalar functions that several families of kernels share."""
