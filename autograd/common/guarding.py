"""A condition of our own among Dynamo's guards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def guard_on(holds: Callable[[Any], bool], text: str, source: Any = None) -> None:
    """Let the graph that Dynamo is tracing run only while `holds` is true of the value at `source`, or of anything.

    `TORCH_LOGS=recompiles` shows `text` when it fails. Dynamo may keep `holds` for ever.
    """
    from tritonops._torch.compiler import GlobalStateSource, install_guard

    def condition(builder: Any, guard: Any) -> None:
        manager = builder.get_guard_manager(guard) if source else builder.guard_manager.root
        manager.add_lambda_guard(holds, [text], None)

    install_guard((source or GlobalStateSource()).make_guard(condition))
