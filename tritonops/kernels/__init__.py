"""Triton kernels, each beside the plan that picks its variant, tile and grid. Internal."""
