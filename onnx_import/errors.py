"""What the importer raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tritonops.errors import ArgumentError


class OnnxError(ArgumentError):
    """Raised for a model that cannot be loaded, run or saved as asked. The message names the cause."""


class InputError(OnnxError):
    """Raised for a call whose inputs are not the ones that the model declares."""


class Problem(NamedTuple):
    """Why one node cannot be imported."""

    node: str
    operator: str
    opset: int | None
    reason: str

    def __str__(self) -> str:
        opset = "no opset" if self.opset is None else f"opset {self.opset}"
        return printable(f"node {self.node!r} ({self.operator}, {opset}): {self.reason}")


class UnsupportedError(OnnxError, NotImplementedError):
    """Raised by :func:`load` for nodes that cannot be imported. The message names them all.

    Attributes:
        problems: One entry for each such node, with its name as `node`, its `operator` and `opset`, and the `reason`.
    """

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = tuple(problems)
        count = "1 node" if len(problems) == 1 else f"{len(problems)} nodes"
        super().__init__("\n  ".join([f"{count} cannot be imported:", *map(str, problems)]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,)


def printable(text: str) -> str:
    """Escape the control characters in `text`, so that a name from a file cannot drive a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def first_line(error: BaseException) -> str:
    """Shorten another library's error, so that it can be quoted in one of ours."""
    return printable(str(error).strip().partition("\n")[0][:400]) or type(error).__name__
