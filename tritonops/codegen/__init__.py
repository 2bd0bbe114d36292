"""The generator of fused elementwise and reduction kernels. Internal; `tritonops.fuse` is its public face.

From first to last:

    expression, primitives               the form of a computation, and its elementwise ops
    builder, formula, tracing            running code on `Value`s gives an expression
    functions, composites, operators,
    reductions, random                   what PyTorch's functions do to values
    derivatives                          an expression's backward is another expression
    binding                              with the operands' shapes: axes, and the form of the results
    schedule, sweeps, tiling             which kernel does what, in which order, on which tiles
    walking, source, plans               the kernels' text, and their launches
"""

from tritonops.codegen import composites, operators, random, reductions  # noqa: F401  (they give `Value` its methods)
