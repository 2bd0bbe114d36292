"""Matmul, and what convolution shares with it: tiles, the time model, the epilogue, split-K and repacks."""
