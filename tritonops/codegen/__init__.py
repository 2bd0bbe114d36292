"""The generator of fused elementwise and reduction kernels. Internal; `tritonops.fuse` is its public face.

From first to last:

    expression, primitives               the form of a computation, and its elementwise ops
    builder, formula, tracing            running code on `Value`s gives an expression
    functions, composites, operators,
    reductions, views, random            what PyTorch's functions do to values
    decompositions                       any other function, as PyTorch takes it apart
    derivatives                          an expression's backward is another expression
    activations                          the activations that other ops fuse, each defined once
    binding                              with the operands' shapes: axes, and the form of the results
    schedule, sweeps, tiling             which kernel does what, in which order, on which tiles
    indexing, source, plans              the kernels' text, and their launches
    epilogues                            an activation's text, as functions that hand-written kernels call
"""

# These give `Value` its methods. `activations` adds those that the others leave out.
from tritonops.codegen import composites, decompositions, operators, random, reductions, views  # noqa: F401, I001
from tritonops.codegen import activations  # noqa: F401
