"""`dynamic_batch`: frees a batch size that an exporter has fixed, so that each sample gets what it would get alone.

The graph is built as the file has it. A value that depends on the sample holds all the samples' values, joined along
its `batch_axis`; that axis may also hold heads or windows, with the sample as its outermost factor. A node runs once
for the whole batch if one of the `rules` shows that it keeps the samples apart, if need be after the samples have been
joined along another axis. Any other node runs sample by sample. Samples whose shapes may differ stay in a list.
"""
