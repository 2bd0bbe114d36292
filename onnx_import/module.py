"""The torch module that `load` returns."""

from __future__ import annotations

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import fx, nn

from tritonops import _torch
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.fusion.exporting import is_non_strict_export, run_for_export
from tritonops.fusion.partition import FusedGraph
from tritonops.onnx_import.batching.propagate import Batch
from tritonops.onnx_import.building.builder import Build
from tritonops.onnx_import.building.emitter import marker_name
from tritonops.onnx_import.building.program import Program, build_program, failing_node, readable_code
from tritonops.onnx_import.checkpoints import VERSION, adapt_checkpoint
from tritonops.onnx_import.editing import current_outputs, current_port
from tritonops.onnx_import.errors import InputError, OnnxError, first_line, printable
from tritonops.onnx_import.files.parsing import ParsedModel
from tritonops.onnx_import.files.reading import Source
from tritonops.onnx_import.files.storage import split_model
from tritonops.onnx_import.interface import Port, bind_inputs, check_batch, check_input
from tritonops.onnx_import.layers.blocks import link_blocks
from tritonops.onnx_import.layers.finding import LayerSpec, find_layers, find_stems
from tritonops.onnx_import.layers.modules import make_layer
from tritonops.onnx_import.layers.tree import Folder, Holder, Survey, Tree, attach, folder_at
from tritonops.onnx_import.tensors import FLOATS
from tritonops.onnx_import.weights import Held, Weight, choose_weights
from tritonops.replay.freezing import Options

_PROGRAM = "_onnx_program"
_DERIVED = (
    "_onnx_options",
    "_onnx_inputs",
    "_onnx_outputs",
    "_onnx_stems",
    "_onnx_defaults",
    "_onnx_tree",
    "_onnx_opened",
    "_onnx_variants",
)
_MARKED = (torch.bool, *FLOATS.values())
_MAX_VARIANTS = 8
_BLANK = nn.Module()


class Origin(NamedTuple):
    """Holds all that is needed, beside the module's own tensors, to write the file and to build the code again."""

    skeleton: bytes
    spare: dict[int, torch.Tensor]  # the large tensors that the module does not hold, by ordinal
    held: tuple[Held, ...]
    weights: tuple[Weight, ...]
    dynamic_batch: bool
    fuse: bool
    is_cut: bool = False  # by `outputs`, whose types the skeleton does not declare
    version: int = 1  # `load` gives `VERSION`; what an earlier one has pickled is built as it was then

    def parse(self) -> tuple[ParsedModel, list[LayerSpec]]:
        model = ParsedModel(self.skeleton, self.spare)
        return model, find_layers(model, self.held, is_reserved, self.version)

    def build(
        self, model: ParsedModel, specs: Sequence[LayerSpec], opened: Sequence[int] = (), given: Sequence[str] = ()
    ) -> Program:
        for index in opened:
            ordinals: set[int | None] = {self.held[each].ordinal for each in specs[index].tensors.values()}
            for name in given:
                if model.ordinal(model.defaults[name].const_value) in ordinals:  # type: ignore[arg-type]
                    raise InputError(f"input {name!r} is a weight of {specs[index].key!r}, which is hooked or changed")
        return build_program(Build(model, self.held, self.batch(), specs, opened, given), self.fuse)

    def batch(self) -> Batch | None:
        return Batch(by_name=self.version > 1) if self.dynamic_batch else None


class OnnxModule(Holder):
    """An ONNX model as a torch module, as :func:`load` returns it.

    It holds the weights under their ONNX names, and hands them to a torch.fx program that holds none. The nodes that
    own weights are layers among its submodules. The program normally does their work without calling them. Once a layer
    has a hook or is replaced, a variant of the program is built that calls that layer and fuses the rest.
    """

    _onnx_origin: Origin
    _onnx_options: Options
    _onnx_mode: bool | None  # None until `train` or `eval` is called
    _onnx_program: fx.GraphModule
    _onnx_opened: tuple[int, ...]  # the layers that it calls
    _onnx_variants: _Variants
    _onnx_tree: Tree
    _onnx_inputs: tuple[Port, ...]
    _onnx_outputs: tuple[Port, ...]
    _onnx_stems: dict[str, tuple[str, int]]  # for an input that a convolution reads, its key and the channels' axis
    _onnx_defaults: frozenset[str]  # the inputs that have an initializer as their default

    def __init__(self, origin: Origin, tensors: Sequence[torch.Tensor], model: ParsedModel) -> None:
        super().__init__()
        vars(self).update(_onnx_origin=origin, _onnx_mode=None, training=False)
        self._onnx_options = Options()
        specs = find_layers(model, origin.held, is_reserved, origin.version)
        flat = {spec.flat_bias for spec in specs}
        for index, (held, tensor) in enumerate(zip(origin.held, tensors, strict=True)):
            tensor.data = tensor.data.flatten() if index in flat else tensor.data
            attach(self, held.key, tensor)
        self._onnx_build(model, specs, None)

    def _onnx_build(self, model: ParsedModel, specs: Sequence[LayerSpec], keys: Sequence[str | None] | None) -> None:
        """Build the program and find the layers.

        `keys` say where the tensors are now. Without them the module holds only tensors, and gets its layers.
        """
        program, self._version = self._onnx_origin.build(model, specs), self._onnx_origin.version
        self._onnx_program, self._onnx_inputs, self._onnx_outputs = program.module, program.inputs, program.outputs
        self._onnx_opened, self._onnx_variants = (), _Variants(self._onnx_origin, program.module)
        self._onnx_tree = tree = Tree(keys or [held.key for held in self._onnx_origin.held], specs)
        self._onnx_stems = find_stems(model, self._onnx_origin.held, specs)
        self._onnx_defaults = frozenset(model.defaults)
        for index, spec in enumerate(specs if keys is None else ()):
            *parts, name = spec.key.split(".")
            like, folder = tree.tensor(self, next(iter(spec.tensors.values()))), folder_at(self, [*parts, name])
            if type(folder) is Folder:  # in a pickle of version 0.1, it may have been replaced
                layer = make_layer(spec, program.ranks.get(index), like, folder, tree.keys, self)
                folder_at(self, parts)._modules[name] = layer
        if keys is None:
            link_blocks(self, model, self._onnx_origin.held, specs, is_reserved)

    def _with_fusion(self, fuse: bool) -> OnnxModule:
        """Return a module with the same weights, layers and modes, fused or not.

        `tritonops.explain` compares the two.
        """
        other = object.__new__(type(self))
        vars(other).update(vars(self), _modules=dict(self._modules))
        other._onnx_origin, other._onnx_opened = self._onnx_origin._replace(fuse=fuse), survey(self).opened
        other._onnx_variants = _Variants(other._onnx_origin, self._onnx_program)
        other._onnx_program = other._onnx_variants.build(other._onnx_opened).module
        return other

    @property
    def input_names(self) -> tuple[str, ...]:
        """The ONNX names of the inputs, in order."""
        return tuple(port.name for port in self._onnx_inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The ONNX names of the outputs, in order."""
        return tuple(port.name for port in self._onnx_outputs)

    @property
    def code(self) -> str:
        """The code that `forward` runs, as Python to be read."""
        return readable_code(program_call(self).program)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model on inputs given by position or by ONNX name. Several outputs are returned as a tuple."""
        ports, named = self._onnx_inputs, tuple(sorted(self._onnx_defaults.intersection(kwargs))) if kwargs else ()
        program, weights, modes = program_call(self, named)
        if named:
            ports = self._onnx_variants.programs[survey(self).opened, named].inputs
        inputs = bind_inputs(ports, args, kwargs)
        device = getattr(self._onnx_program, marker_name(torch.bool)).device
        for port, given in zip(ports, inputs, strict=True):
            is_new = port.name in self._onnx_stems and isinstance(given, torch.Tensor) and not port.fits(given.shape)
            check_input(current_port(self, port) if is_new else port, given, current_dtype(self, port), device)
        if self._onnx_origin.dynamic_batch and len(inputs) > 1:
            check_batch(ports, inputs)
        try:
            outputs = _runnable(self, program, modes)(weights, modes, *inputs)
        except (RuntimeError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            if torch.compiler.is_compiling() or isinstance(error, torch.OutOfMemoryError):
                raise
            node = printable(_culprit(self, program, inputs, named, error))
            raise OnnxError(f"{f'node {node}' if node else 'the model'} failed: {first_line(error)}") from error
        return outputs[0] if len(outputs) == 1 else outputs

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if mode and any(p.dtype == torch.float16 and p.requires_grad for p in self.parameters()):
            warnings.warn(
                "this model's parameters are float16, in which Adam gives NaN and small updates are lost; "
                "load it without a dtype, or with dtype=torch.float32 and train it under torch.autocast",
                stacklevel=2,
            )
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._onnx_variants.programs.clear()  # they are no submodules, so their constants would stay behind
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, *rest: Any) -> None:
        adapt_checkpoint(self, state_dict, prefix, local_metadata.get("version"))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def __repr__(self) -> str:
        inputs = [current_port(self, port) for port in self._onnx_inputs]
        takes, gives = (", ".join(port.declaration for port in ports) for ports in (inputs, current_outputs(self)))
        return f"OnnxModule({takes} -> {gives})"

    def __getstate__(self) -> dict[str, Any]:
        """Keep the ONNX graph in a copy or a pickle, and not the generated code, which later versions may change."""
        state = {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}
        state["_modules"] = {name: child for name, child in self._modules.items() if name != _PROGRAM}
        options = {name: getattr(self._onnx_options, name) for name in ("freeze", "cuda_graphs", "tune")}
        state[_PROGRAM] = {"markers": _markers(self._onnx_program), "keys": self._onnx_tree.keys, "options": options}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        settings = state.pop(_PROGRAM)
        super().__setstate__(state | {"_onnx_options": Options(**settings.get("options", {}))})
        if "keys" not in settings:  # version 0.1 had plain modules that only held tensors, and one mode
            self._onnx_mode = self.training if any(mode is not None for mode in settings["modes"]) else None
            for module in self.modules():
                module.__class__ = Folder if type(module) is nn.Module else type(module)
        self._onnx_build(*self._onnx_origin.parse(), settings.get("keys"))
        _convert(self._onnx_program, settings["markers"])


class ProgramCall(NamedTuple):
    """A program and its arguments: `program.forward(weights, modes, *inputs)` is what the module computes now.

    `modes` is hashable.
    """

    program: fx.GraphModule
    weights: list[Any]
    modes: tuple[bool | None, ...]


def _runnable(module: OnnxModule, program: Any, modes: Sequence[bool | None]) -> Callable[..., Any]:
    if torch.compiler.is_compiling() or not module._onnx_origin.fuse:
        if (
            module._onnx_origin.fuse
            and is_non_strict_export()
            and not (module.training or any(modes) or is_onnx_export())
        ):
            return functools.partial(run_for_export, program)
        return program.forward  # not `__call__`, where fx prints a traceback of its own
    module._onnx_options.training_calls += module.training or torch.is_grad_enabled()
    if "staged" not in vars(program):
        program.staged = FusedGraph(program, module._onnx_options)
    return program.staged


def survey(module: OnnxModule) -> Survey:
    return module._onnx_tree.survey(module)


def program_call(module: OnnxModule, given: tuple[str, ...] = ()) -> ProgramCall:
    """Return the program that the module runs now, with its arguments.

    `given` names the inputs with a default that the program is to take, after the usual ones.
    """
    tree, program = module._onnx_tree, module._onnx_program
    modules, opened, modes = tree.survey(module)
    if opened != module._onnx_opened or given:
        _add_variant(module._onnx_variants.number, opened, given)
        program = module._onnx_variants.programs[opened, given].module
    weights = tree.tensors(modules, program.reads)  # type: ignore[arg-type]
    return ProgramCall(program, weights + [modules[number] for number in tree.layers] if opened else weights, modes)


class _Variants:
    """The programs that call some layers or take some inputs that have defaults. Their constants follow `usual`'s."""

    live: ClassVar[weakref.WeakValueDictionary[int, _Variants]] = weakref.WeakValueDictionary()
    numbers: ClassVar[Iterator[int]] = itertools.count()

    def __init__(self, origin: Origin, usual: fx.GraphModule) -> None:
        self.origin, self.usual, self.number = origin, usual, next(self.numbers)
        self.programs: dict[tuple[tuple[int, ...], tuple[str, ...]], Program] = {}
        self.live[self.number] = self

    def build(self, opened: Sequence[int], given: Sequence[str] = ()) -> Program:
        """Build a variant.

        The first call may come from a tracer or under inference mode, neither of which must touch the constants.
        """
        with _torch.no_dispatch_modes(), _torch.no_torch_function(), torch.inference_mode(False):
            program = self.origin.build(*self.origin.parse(), opened, given)
            _convert(program.module, _markers(self.usual))
        return program


def _add_variant(number: int, opened: tuple[int, ...], given: tuple[str, ...]) -> bool:
    """Build a variant of the program unless it exists.

    Dynamo runs this and does not trace it. In torch 2.11 that needs constant arguments, hence the number.
    """
    variants = _Variants.live[number]
    if (opened, given) not in variants.programs:
        if len(variants.programs) == _MAX_VARIANTS:
            del variants.programs[next(iter(variants.programs))]
        variants.programs[opened, given] = variants.build(opened, given)
    return True


# This is `torch.compiler.assume_constant_result`, which would import Dynamo.
_torch.constant_under_compile(_add_variant)


def _markers(program: fx.GraphModule) -> dict[torch.dtype, torch.Tensor]:
    return {dtype: getattr(program, marker_name(dtype)) for dtype in _MARKED}


def _convert(program: fx.GraphModule, markers: Mapping[torch.dtype, torch.Tensor]) -> None:
    """Do to a new program's constants what `.to()` has done to `markers`."""
    for name, buffer in list(program.named_buffers(recurse=False)):
        dtype = markers[buffer.dtype].dtype if buffer.dtype in markers else buffer.dtype
        setattr(program, name, buffer.to(markers[torch.bool].device, dtype))


def _culprit(
    module: OnnxModule, program: fx.GraphModule, inputs: Sequence[Any], given: tuple[str, ...], error: Exception
) -> str:
    """Return the node that has raised `error`.

    If it is one of several that are fused, a run without fusion tells which.
    """
    nodes = failing_node(program, error)
    if " + " in nodes:
        program, weights, modes = program_call(module._with_fusion(False), given)
        weights = [w.clone() if isinstance(w, torch.Tensor) and not w.requires_grad else w for w in weights]
        try:
            with torch.no_grad():
                program.forward(weights, modes, *inputs)
        except Exception as again:
            return failing_node(program, again)
    return nodes


def is_reserved(part: str, depth: int) -> bool:
    """Whether a part of a key would hide an attribute of the module that has to hold it."""
    # torch.export moves the keys into a GraphModule, so its attributes count too.
    own = hasattr(OnnxModule, part) or hasattr(fx.GraphModule, part) or part == "meta"
    return hasattr(_BLANK, part) or part.startswith("_onnx_") or (depth == 0 and own)


def current_dtype(module: OnnxModule, port: Port) -> torch.dtype | None:
    """Return the dtype that an input needs now, after `dtype=` or `.to()`."""
    if port.element_type not in FLOATS:
        return port.dtype
    return getattr(module._onnx_program, marker_name(FLOATS[port.element_type])).dtype


def load(
    model: Source,
    *,
    fuse: bool = True,
    dtype: torch.dtype | None = None,
    dynamic_batch: bool = False,
    trainable: Mapping[str, bool] | None = None,
    outputs: Sequence[str] | None = None,
    freeze: bool = False,
    cuda_graphs: bool = False,
    tune: bool = False,
) -> OnnxModule:
    """Import an ONNX model as a torch module that runs on the kernels and can be trained.

    :doc:`onnx` describes the module, its layers and what is supported.

    Args:
        model: A path, the bytes of a file, a binary file object, or a `ModelProto`, which is left unchanged. External
            data needs a path, or a file object that has one.
        fuse: Whether neighbouring nodes share a kernel, as in :func:`tritonops.optimize`.
        dtype: The floating-point type to hold the weights and to compute in, instead of the file's. Without it, a
            file of half precision computes in that, and its weights are held in float32 so that they can train.
        dynamic_batch: Whether to accept any batch size where the file has fixed one. Each sample gets what the file
            computes for it alone.
        trainable: A mapping from ONNX names of tensors to whether they are Parameters. It overrides the importer's
            choice, which :func:`list_weights` shows.
        outputs: The ONNX names of the values to return, in place of the file's outputs. The nodes, weights and inputs
            that they do not need are dropped.
        freeze, cuda_graphs, tune: As in :func:`tritonops.optimize`. They need `fuse`.

    Returns:
        An :class:`OnnxModule` on the CPU, in eval mode.

    Raises:
        OSError: The file cannot be read.
        UnsupportedError: Some nodes cannot be imported. The message lists them all.
        OnnxError: The model is malformed, or an argument does not fit it.

    Example:
        >>> import onnx
        >>> from tritonops import onnx_import
        >>> proto = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 17]>
        ...     scale (float[2] x) => (float[2] y) <float[2] w = {2, 3}> { y = Mul (x, w) }
        ... ''')
        >>> model = onnx_import.load(proto)
        >>> model(torch.tensor([1.0, 10.0])).tolist()
        [2.0, 30.0]
    """
    if dtype is not None and dtype not in FLOATS.values():
        raise OnnxError(f"dtype must be one of {tuple(FLOATS.values())}, got {dtype!r}")
    if trainable is not None and not isinstance(trainable, Mapping):
        raise TypeError(f"trainable must map names to True or False, got {type(trainable).__name__}")
    if (freeze or cuda_graphs or tune) and not fuse:
        raise OnnxError("freeze, cuda_graphs and tune work on the fused model, so they cannot go with fuse=False")
    skeleton, large = split_model(model, outputs)
    parsed = ParsedModel(skeleton, large)
    choice = choose_weights(parsed, trainable or {}, is_reserved)
    for held, tensor in zip(choice.held, choice.tensors, strict=True):
        large.pop(held.ordinal, None)
        if held.is_widened and dtype is None:
            tensor.data = tensor.data.float()
    origin = Origin(
        skeleton, large, tuple(choice.held), tuple(choice.weights), dynamic_batch, fuse, outputs is not None, VERSION
    )
    module = OnnxModule(origin, choice.tensors, parsed)
    module._onnx_options = Options(freeze, cuda_graphs, tune)
    return module if dtype is None else module.to(dtype)


def list_weights(module: OnnxModule) -> list[Weight]:
    """List every initializer and Constant of an imported model, with its key, its role and whether it is trained.

    The list describes the model as it was loaded. It does not follow later changes, such as a replaced layer.

    Args:
        module: What :func:`load` returned.

    Returns:
        A list with one :class:`Weight` for each tensor.

    Example:
        >>> import onnx
        >>> from tritonops import onnx_import
        >>> proto = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 17]>
        ...     scale (float[2] x) => (float[2] y) <float[2] w = {2, 3}> { y = Mul (x, w) }
        ... ''')
        >>> onnx_import.list_weights(onnx_import.load(proto))
        [Weight(name='w', key='w', shape=(2,), role='weight', trainable=True)]
    """
    return list(module._onnx_origin.weights)
