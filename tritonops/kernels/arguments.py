"""The records of arguments that ops, their kernels and their references share.

An op's schema is derived from the types of its fields. `Annotated` gives a field's text in the schema, with `{}` for
its name, where the type does not tell.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

from torch import Tensor

from tritonops.geometry import Ints

Maybe = Tensor | None
SymInt = Annotated[int, "SymInt {}"]
SymInts = Annotated[Ints, "SymInt[] {}"]
# A field with a default goes to the end of the schema, so programs that were saved without it still open.
Added = Annotated[Maybe, "Tensor? {}=None"]


class Activation(NamedTuple):
    """An activation by name, and its parameter: a number, or a tensor with one value or one for each channel.

    A caller gives either as `slope`. An op takes a tensor as `parameter`.
    """

    name: Annotated[str | None, "str? activation"] = None
    slope: Annotated[Any, "float {}"] = 0.0
    parameter: Added = None

    @property
    def value(self) -> Any:
        return self.slope if self.parameter is None else self.parameter

    @property
    def has_tensor(self) -> bool:
        return self.name is not None and isinstance(self.value, Tensor)

    @property
    def is_prelu(self) -> bool:
        return self.name == "leaky_relu" and self.has_tensor


IDENTITY = Activation()


class Epilogue(NamedTuple):
    """y = activation(alpha × GEMM + bias + beta × residual), and which other results to return."""

    bias: Maybe = None
    residual: Maybe = None
    alpha: float = 1.0
    beta: float = 1.0
    activation: Activation = IDENTITY
    keep_preactivation: bool = False
    return_stats: bool = False


class ConvWindow(NamedTuple):
    """How a filter slides. The padding at the end of each axis follows from the sizes."""

    stride: Ints
    dilation: Ints
    before: SymInts
    groups: int

    @property
    def per_axis(self) -> tuple[Ints, Ints, Ints]:
        return self.stride, self.dilation, self.before


class Geometry(NamedTuple):
    """A convolution's window, and the spatial sizes and the layout of its result."""

    sizes: SymInts
    window: ConvWindow
    transposed: bool
    channels_last: bool


class NormArguments(NamedTuple):
    """activation(gate × normalized input + residual). It normalizes by a frozen `mean` and `var`, or by the batch."""

    input: Tensor
    weight: Maybe
    bias: Maybe
    residual: Maybe
    stats: Maybe  # the batch's, if they are known
    mean: Maybe
    var: Maybe
    eps: float
    activation: Activation = IDENTITY
    fix_gamma: bool = False
    shift: bool = False
    gate: Added = None  # a contiguous vector with a factor for each image, as drop path draws; it gets no gradient

    @property
    def gamma(self) -> Maybe:
        return None if self.fix_gamma else self.weight

    @property
    def mean_var(self) -> Any:
        """The statistics to normalize by, or None if they are yet to be measured."""
        return (self.mean, self.var) if self.mean is not None else None if self.stats is None else tuple(self.stats)

    def parameters(self, measured: Maybe = None) -> Any:
        """Return the weight, bias, mean and variance as the kernels take them."""
        stats = self.stats if measured is None else measured
        mean, var = (stats, stats) if self.mean is None else (self.mean, self.var)
        return self.gamma, self.bias, mean, var
