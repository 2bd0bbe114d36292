"""Faults in Hopper's SASS that no interpreter can show. A search follows every path, a loop's back edge included.

A warpgroup matmul (HGMMA) runs asynchronously. One marked `gsb0` closes a group, and `WARPGROUP.DEPBAR.LE gsb0, n`
waits until only the newest n groups are in flight.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from tritonops.offline.sass import Code, Instruction

_MOST_GROUPS = 64  # more than any wait names, so that a search through a loop without a wait ends


def _reached(code: Code, start: int, step: Callable[[Instruction, int], int | None]) -> Iterator[Instruction]:
    """The instructions that can follow `code[start]`. `step` updates a path's count, or ends the path with None."""
    position = {line.address: index for index, line in enumerate(code)}
    seen, frontier = set(), [(start, 0)]
    while frontier:
        index, count = frontier.pop()
        line = code[index]
        if (after := step(line, count)) is None:
            continue
        following = [index + 1] if line.falls_through and index + 1 < len(code) else []
        for next_index in following + ([] if line.destination is None else [position[line.destination]]):
            if (next_index, after) not in seen:
                seen.add((next_index, after))
                frontier.append((next_index, after))
                yield code[next_index]


def _is_wait(line: Instruction) -> bool:
    return line.opcode.startswith("WARPGROUP.DEPBAR")


def _groups_closed(line: Instruction, closed: int) -> int | None:
    """Counts the groups closed since one matmul began, until a wait covers that matmul."""
    if _is_wait(line) and not line.predicated and closed > int(line.operands.rpartition(",")[2], 16):
        return None
    return min(closed + (line.name == "HGMMA" and "gsb0" in line.operands), _MOST_GROUPS)


def overwritten_operands(code: Code) -> set[Instruction]:
    """The instructions that write a register from which a matmul in flight may still read its left operand."""
    found = set()
    for index, line in enumerate(code):
        if line.name == "HGMMA" and (left := re.match(r"R\d+, R(\d+),", line.operands)):
            operand = set(range(int(left[1]), int(left[1]) + 4))
            found |= {other for other in _reached(code, index, _groups_closed) if operand.intersection(other.written)}
    return found


def accesses_before_the_wait(code: Code) -> set[Instruction]:
    """The accesses to global memory that a dependent launch can make while the kernel before it still runs."""
    reached = _reached(code, 0, lambda line, _: None if line.name == "ACQBULK" and not line.predicated else 0)
    return {line for line in reached if line.access_bytes}


def early_refills(code: Code) -> set[Instruction]:
    """The copies into shared memory that follow a wait with no barrier between.

    A wait covers one warpgroup only, so another may still be reading the buffer that such a copy fills.
    """
    waits = [index for index, line in enumerate(code) if _is_wait(line)]
    reached = (
        other for index in waits for other in _reached(code, index, lambda line, _: None if line.name == "BAR" else 0)
    )
    return {line for line in reached if line.name in ("UTMALDG", "LDGSTS")}


def packed_adds_of_zero(code: Code) -> set[Instruction]:
    """No compiler writes one on purpose, so each stands for a constant that was lost."""
    return {line for line in code if line.opcode == "VIADD.16x2" and line.operands.endswith((" 0x0", " RZ"))}
