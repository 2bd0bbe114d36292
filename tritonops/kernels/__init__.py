"""Triton kernels, each beside its plan. Internal.

`triton.jit` reads each function's source, which adds up. So the large families are imported where they are first used.
"""
