"""What an epilogue reads and writes: its tensors at a launch, and their forms in a plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tritonops.kernels.arguments import Added
from tritonops.kernels.common.activations import ActivationSpec
from tritonops.kernels.common.indexing import constants, encode_divisors, encode_sizes
from tritonops.kernels.common.tile_io import Layout, layout_of
from tritonops.kernels.common.views import broadcast, tile_reach
from tritonops.kernels.norm.batch.columns import encode_steps
from tritonops.runtime import Spec, Target


class Dact(NamedTuple):
    """The tensors of the layer that made a convolution's input. The first three have the strides of y."""

    # Where its activation's derivative is taken, or the bytes of a `relu_mask`. None normalizes `unnormalized` again.
    saved: Any = None
    unnormalized: Any = None  # the input of its batch norm
    shortcut: Any = None  # the input of a second batch norm, whose result was its residual
    shortcut_stats: Any = None  # that norm's, (2, channels)
    bias_sums: Any = None  # written, (tiles, channels): Σ g, with g the gradient behind the activation
    scale_sums: Any = None  # Σ g × (unnormalized − mean) × rstd
    shortcut_sums: Any = None  # the same for the shortcut
    vector_sums: Any = ()  # the same for the gradients of the activation's vectors, or of the first few
    gate: Any = None  # a factor for each image, between that norm and the residual. The norm's sums include it.
    groups: Any = ()  # for a group norm, encoded: the parts of the sums that each image has, and a group's channels


class MoreK(NamedTuple):
    """A second 1×1 convolution, which a matmul takes as further steps of K. So the two add up before any rounding."""

    source: Added = None  # has the shape of y
    matrix: Added = None  # its contiguous filter
    constant: Added = None  # its contiguous bias, in the accumulator's dtype


NO_MORE_K = MoreK()


class Extras(NamedTuple):
    """The tensors of an epilogue, each None where it is not wanted."""

    bias: Any = None
    residual: Any = None
    preactivation: Any = None  # written, with the strides of y, for a backward that cannot work from y
    welford: Any = None  # written: the count, mean and M2 of each tile's channels
    norm: Any = None  # a batch norm's `Parameters`: applied, or with `dact` differentiated
    dact: Any = None
    nan_flag: Any = None  # an int32 that is set to 1 if a result is NaN
    operands: Any = None  # the activation's vectors and tiles
    of_images: Any = ()  # its vectors with a value for each image
    results: Any = ()  # written, with the strides of y: its further results
    relu_mask: Any = None  # written: a bit for each value of y
    means: Any = ()  # written: each tile's part of the mean of its image's channels; and an image's encoded pixels
    more_k: Any = ()  # a `MoreK`, which only the kernels of `matmul_plan.py` take


NO_EXTRAS = Extras()


class Epilogue(NamedTuple):
    """The part of an epilogue that a plan fixes."""

    y: Layout
    residual: Layout
    bias_stride: int
    norm_steps: Any
    channels: tuple[int, ...]  # encoded
    image: tuple[Any, ...]  # the encoded `image_stride`, if there is one
    tiles: tuple[Layout, ...]  # of the activation
    STEPS: Any  # of its vectors
    # These two say whether `Extras` has a norm and a dact: Triton 3.6 cannot compare a tuple that holds a None.
    EPS: Any
    DACT: Any
    REDUCES: Any
    MASK_RUN: Any  # how many bytes of a `relu_mask` one load may take
    PIXELS: Any
    ACTIVATION: Any  # its generated forward, or with dact its backward; or None
    BY_TMA: Any  # whether y is a pair, of a descriptor and the corner of the tile's box
    PIPELINED: Any  # whether its tiles come through shared memory
    HAS_PTX: Any  # whether the target takes inline PTX


class Output(NamedTuple):
    """The result of a GEMM as its plan sees it. The channels are the last axis."""

    y: Spec
    residual: Spec | None = None  # of y's shape, with zero strides where it is broadcast
    bias: Spec | None = None
    activation: ActivationSpec | None = None
    keeps_preactivation: bool = False
    reduces: bool = False  # over the rows of each tile, for statistics or sums
    norm: tuple[float, tuple[Any, ...]] | None = None  # its eps, and the strides of its parameters
    dact_tensors: int | None = None  # how many tensors like y a dact reads; None without dact
    reads_mask: bool = False  # whether it reads a `relu_mask` too
    split_stride: int = 0  # where y holds partial sums, the distance from one split's to the next's
    splits: int = 1
    pixels: int = 1  # whose channels lie side by side along the last axis
    sums_by_image: bool = False  # each image gets statistics of its own, so the sums of several tiles must stay apart
    image_stride: int = 0  # of y, if it reads a value for each image. So the rows of several images may still merge.
    more_k: Spec | None = None  # the source of a `MoreK`

    @property
    def tiles(self) -> tuple[Spec, ...]:
        """The residual and the activation's tiles: what the epilogue reads with strides other than y's."""
        tiles = self.activation.tiles if self.activation else ()
        return (self.residual, *tiles) if self.residual else tiles

    @property
    def specs(self) -> tuple[Spec, ...]:
        """y, and all that has its shape but strides of its own."""
        return self.y, *self.tiles, *filter(None, [self.more_k])

    @property
    def dact_reads(self) -> float:
        """What a dact reads, in units of y's bytes."""
        return (self.dact_tensors or 0) + self.reads_mask / (8 * self.y.dtype.itemsize)

    @property
    def further_writes(self) -> float:
        """What it writes besides y, in units of y's bytes."""
        function = self.activation and self.activation.function
        size = sum(dtype.itemsize for dtype in function.results) + function.masks / 8 if function else 0
        return self.keeps_preactivation + size / self.y.dtype.itemsize

    @property
    def reach(self) -> int:
        return max([tile_reach(self.y) + self.split_stride * (self.splits - 1), *map(tile_reach, self.specs)])

    @property
    def bytes(self) -> int:
        written = int(self.y.bytes * self.splits * (1 + self.further_writes))
        read = sum(spec.bytes for spec in (*self.specs[1:], self.bias) if spec)
        read += self.y.shape[-1] ** 2 * self.more_k.dtype.itemsize if self.more_k else 0
        return written + int(self.y.bytes * self.dact_reads) + read

    @property
    def has_dact(self) -> bool:
        return self.dact_tensors is not None

    @property
    def only_stores(self) -> bool:
        """Whether the epilogue is short: one store, no load of a tile, no sum, and few instructions for each value."""
        is_long = self.further_writes or self.image_stride or (self.activation and self.activation.function.is_long)
        return not (is_long or self.tiles or self.reduces or self.has_dact or self.more_k)

    @property
    def is_heavy(self) -> bool:
        """Whether its activation leaves a thread registers for only half as many values."""
        if self.activation and self.activation.tiles and not self.has_dact:
            results = self.y.dtype, *self.activation.function.results
            if any(dtype.itemsize > 2 for dtype in results):  # as in a float32 residual stream
                return True
        is_training = self.has_dact or self.further_writes
        return bool(is_training and self.activation and self.activation.function.is_heavy)

    @property
    def is_tight(self) -> bool:
        """Whether a dact's sums leave a matmul short of registers.

        With no activation, nothing ties the sums to the layout of the loads, and Triton holds the tile in both.
        Beside a norm's terms, any derivative longer than ReLU's takes the last registers.
        """
        is_long = not self.activation or (self.norm and self.activation.function.name != "relu")
        return bool(self.dact_reads and self.reduces and is_long)

    @property
    def most_per_thread(self) -> int:
        """How many values a thread may hold in a kernel that finishes its tile whole."""
        return 32 if self.is_heavy and self.has_dact else 128

    def slices(self, per_thread: int) -> int:
        """In how many parts to finish a tile of which each thread holds this many values, so that none spills."""
        is_crowded = self.dact_reads or len(self.tiles) + bool(self.image_stride) > 1
        is_crowded = is_crowded or (self.y.dtype.itemsize > 2 and self.activation is not None)
        return 2 if is_crowded and per_thread > (32 if self.is_heavy else 64) else 1

    def broadcast(self) -> Output:
        return self.with_specs([self.y, *(broadcast(spec, self.y.shape) for spec in self.specs[1:])])

    def viewed(self, view: Callable[[Spec], Spec]) -> Output:
        return self.with_specs([view(spec) for spec in self.specs])

    def with_specs(self, specs: list[Spec]) -> Output:
        """Return it with these in place of its `specs`."""
        tiles = tuple(specs[1 + bool(self.residual) : 1 + len(self.tiles)])
        activation, more_k = self.activation and self.activation._replace(tiles=tiles), self.more_k and specs[-1]
        return self._replace(y=specs[0], residual=self.residual and specs[1], activation=activation, more_k=more_k)

    def epilogue(
        self, target: Target, row_axes: int, run: int = 1, by_tma: bool = False, pipelined: bool = False
    ) -> Epilogue:
        """Encode it for a kernel whose rows are the split and y's first `row_axes` axes. `run` is `layout_of`'s."""

        def layout(spec: Spec) -> Layout:
            split = spec._replace(shape=(self.splits, *spec.shape), strides=(self.split_stride, *spec.strides))
            return layout_of(split, 1 + row_axes, run)

        bias_stride = self.bias.strides[0] if self.bias else 0
        eps, steps = (self.norm[0], encode_steps(self.norm[1])) if self.norm else (None, None)
        layouts = layout(self.y), layout(self.residual or self.y)
        channels, (function, vector_steps, tiles) = self.y.shape[-1] // self.pixels, self.activation or (None, (), ())
        fixed = constants(
            (
                vector_steps,
                eps,
                self.has_dact,
                self.reduces,
                4 if self.reads_mask and channels % 32 == 0 else 1,
                self.pixels,
                function and (function.backward if self.has_dact else function.forward),
                by_tma,
                pipelined,
                target.backend == "cuda",
            )
        )
        sizes = encode_sizes([channels]), encode_divisors([self.image_stride] if self.image_stride else [])
        return Epilogue(*layouts, bias_stride, steps, *sizes, tuple(map(layout, tiles)), *fixed)
