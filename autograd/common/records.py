"""Nested records of arguments, as the flat tuples that the dispatcher and autograd take.

A record is a NamedTuple or a dataclass. Its leaves have distinct names, by which gradients are asked for and returned.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from tritonops.kernels.arguments import Added, Maybe
from tritonops.runtime.choosing import choosing_by, thread

Names = tuple[Any, ...]  # of leaves; a tensor in a `Tensor[]` is named by its index
Gradients = dict[Any, Maybe]
AddedDtype = Annotated[Any, "ScalarType? {}=None"]  # last in the schema, as an `Added` tensor is

_SCHEMA_TYPES: dict[Any, str] = {
    **{Tensor: "Tensor", Maybe: "Tensor?", tuple[Tensor, ...]: "Tensor[]", torch.dtype: "ScalarType"},
    **{bool: "bool", int: "int", int | None: "int?", float: "float", str: "str", str | None: "str?"},
    **{tuple[int, ...]: "int[]", tuple[float, ...]: "float[]", Names: "str[]"},
}


class Layout(NamedTuple):
    """How one type of record is flattened. The functions are generated, since every call of an op runs some."""

    parameters: str  # as a schema has them
    names: Names  # of the leaves in the schema's order, but for a last `Tensor[]`
    tensor_names: Names
    flat: Callable[[Any], tuple[Any, ...]]  # the leaves, with a last `Tensor[]` spread out
    build: Callable[..., Any]  # (type, *leaves) -> record
    tensors: Callable[[Any], tuple[Maybe, ...]]
    options: Callable[[Any], tuple[Any, ...]]  # the other leaves
    join: Callable[..., Any]  # (type, options, iterator of tensors) -> record


@functools.cache
def layout_of(record: Any) -> Layout:
    """Derive a record's layout from the annotations of its fields."""
    leaves: list[tuple[str, str, str]] = []  # the text in a schema, the name and the path
    scope: dict[str, Any] = {}
    added: list[str] = []

    def fields(kind: Any, parent: str) -> str:
        """List the leaves, and return the arguments of the constructor with `{}` for each leaf."""
        hints, parts = get_type_hints(kind, include_extras=True), []
        for name in kind.__match_args__:
            hint, path = hints[name], f"{parent}.{name}"
            if isinstance(hint, type) and hasattr(hint, "__match_args__"):
                scope[hint.__name__] = hint
                parts.append(f"{hint.__name__}({fields(hint, path)})")
            else:
                (text,) = getattr(hint, "__metadata__", [f"{_SCHEMA_TYPES.get(hint, 'Any')} {{}}"])
                leaves.append((text.format(name), text.format(name).split()[1].removesuffix("=None"), path))
                added.extend([path] * (hint in (Added, AddedDtype)))
                parts.append("{}")
        return ", ".join(parts)

    def getter(paths: list[str]) -> Any:
        return eval(f"lambda record: ({''.join(f'{path}, ' for path in paths)})", {})

    arguments, places = fields(record, "record"), itertools.count()
    ordered = sorted(leaves, key=lambda leaf: (leaf[0].endswith("=None"), leaf[2] in added))
    star = {name: "*" * text.startswith("Tensor[]") for text, name, _ in ordered}
    tensors = {name: star[name] + path for text, name, path in leaves if text.startswith("Tensor")}
    # The dispatcher leaves out the last arguments if they have their defaults.
    signature = ", ".join(star[name] + name + "=None" * text.endswith("=None") for text, name, _ in ordered)
    taken = {name: "tuple(tensors)" if star[name] else "next(tensors)" for name in tensors}
    joined = (taken.get(name) or f"options[{next(places)}]" for _, name, _ in leaves)
    return Layout(
        parameters=", ".join(text for text, _, _ in ordered),
        names=tuple(name for name in star if not star[name]),
        tensor_names=tuple(name for name in tensors if not star[name]),
        flat=getter([star[name] + path for _, name, path in ordered]),
        build=eval(f"lambda cls, {signature}: cls({arguments.format(*(name for _, name, _ in leaves))})", scope),
        tensors=getter(list(tensors.values())),
        options=getter([path for _, name, path in leaves if name not in tensors]),
        join=eval(f"lambda cls, options, tensors: cls({arguments.format(*joined)})", scope),
    )


def save(ctx: Any, *items: Any) -> None:
    """`ctx.save_for_backward` for tensors and records. Held in `ctx`, a record's tensors would escape checkpointing.

    Only the last item may have a `Tensor[]`.
    """
    tensors: list[Maybe] = []
    records: list[Any] = []
    for item in items:
        if item is None or isinstance(item, Tensor):
            tensors.append(item)
            records.append(None)
        else:
            kind: Any = type(item)
            layout = layout_of(kind)
            tensors += layout.tensors(item)
            records.append(functools.partial(layout.join, kind, layout.options(item)))
    ctx.records = records
    if thread.chooser:
        ctx.chooser = thread.chooser
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> list[Any]:
    """Return the items that `save` was given."""
    tensors = iter(ctx.saved_tensors)
    return [(join or next)(tensors) for join in ctx.records]


def by_position(backward: Callable[..., Gradients], names: Names) -> Callable[..., tuple[Maybe, ...]]:
    """Turn `backward(ctx, needs, *grads)`, which deals in names, into the one that autograd calls.

    `names` are those of the Function's first inputs. Any further ones are numbered from 0.
    """

    @functools.lru_cache(maxsize=64)
    def named(flags: tuple[bool, ...]) -> tuple[Names, Gradients]:
        keys = (*names, *range(len(flags) - len(names)))
        return tuple(itertools.compress(keys, flags)), dict.fromkeys(keys)

    def positional(ctx: Any, *grads: Any) -> tuple[Maybe, ...]:
        needs, zeros = named(ctx.needs_input_grad)
        if chooser := getattr(ctx, "chooser", None):  # of the model that ran the forward
            with choosing_by(chooser):
                found = backward(ctx, needs, *grads)
        else:
            found = backward(ctx, needs, *grads)
        return (*(zeros | found).values(),)  # autograd refuses the extra one of a wrong name

    return positional


def eager_function(name: str, names: Names, forward: Callable[..., Any], backward: Callable[..., Gradients]) -> Any:
    """Return `apply(state, *tensors)` of a Function of tensors with these names, for calls that nothing transforms.

    It costs a fifth of a Function with `setup_context`, and skips `Function.apply`, which only prepares for transforms.
    """
    members = {"forward": staticmethod(forward), "backward": staticmethod(by_position(backward, ("", *names)))}
    function: Any = type(name, (torch.autograd.Function,), members)
    return super(torch.autograd.Function, function).apply
