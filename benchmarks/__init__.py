"""Benchmarks, and the gates that stand in for them without a GPU. Run them from a checkout."""
