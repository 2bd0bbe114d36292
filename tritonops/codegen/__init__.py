"""The generator of fused elementwise and reduction kernels. Internal; `tritonops.fuse` is its public face.

builder, functions, reductions   PyTorch's functions, run on `Value`s, give an `Expression`
derivatives                      an expression's backward is another expression
binding                          with the operands' shapes: axes and results
schedule, sweeps, tiling         which kernel does what, in which order, on which tiles
walking, source, plans           the kernels' text and their launches
"""

from tritonops.codegen import functions, random, reductions  # noqa: F401  (they fill the table of fusable functions)
