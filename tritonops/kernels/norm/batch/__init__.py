"""Batch, instance and group norm: one scale and shift for each column of a `MatrixView`."""
