"""Faults in Hopper's SASS that no interpreter can show. A search follows every path, a loop's back edge included.

A warpgroup matmul (HGMMA) runs asynchronously. One marked `gsb0` closes a group, and `WARPGROUP.DEPBAR.LE gsb0, n`
waits until only the newest n groups are in flight.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from tritonops.offline.sass import Code, Instruction

_MOST_GROUPS = 64  # more than any wait names, so that a search through a loop without a wait ends


def _successors(code: Code) -> Callable[[int], list[int]]:
    """Return a function from the place of an instruction to the places of those that can run next."""
    position = {line.address: index for index, line in enumerate(code)}

    def successors(index: int) -> list[int]:
        line = code[index]
        call = re.search(r"0x\w+", line.operands) if line.name == "CALL" else None  # It returns, so it falls through.
        jump = int(call[0], 16) if call else line.destination
        following = [index + 1] if line.falls_through and index + 1 < len(code) else []
        return following + ([position[jump]] if jump is not None and jump in position else [])

    return successors


def _reached(code: Code, start: int, step: Callable[[Instruction, int], int | None]) -> Iterator[Instruction]:
    """Yield the instructions that can follow `code[start]`. `step` updates a path's count, or ends it with None."""
    successors, seen, frontier = _successors(code), set(), [(start, 0)]
    while frontier:
        index, count = frontier.pop()
        if (after := step(code[index], count)) is None:
            continue
        for next_index in successors(index):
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
    """Find the writes to a register from which a matmul in flight may still read its left operand."""
    found = set()
    for index, line in enumerate(code):
        if operand := set(line.left_registers):
            found |= {other for other in _reached(code, index, _groups_closed) if operand.intersection(other.written)}
    return found


def accesses_before_the_wait(code: Code) -> set[Instruction]:
    """Find the accesses to global memory that a dependent launch can make while the kernel before it still runs."""
    reached = _reached(code, 0, lambda line, _: None if line.name == "ACQBULK" and not line.predicated else 0)
    return {line for line in reached if line.access_bytes}


def early_refills(code: Code) -> set[Instruction]:
    """Return the copies into shared memory that follow a wait with no barrier between.

    A wait covers one warpgroup only, so another may still be reading the buffer that such a copy fills.
    """
    waits = [index for index, line in enumerate(code) if _is_wait(line)]
    reached = (
        other for index in waits for other in _reached(code, index, lambda line, _: None if line.name == "BAR" else 0)
    )
    return {line for line in reached if line.name in ("UTMALDG", "LDGSTS")}


def unwritten_reads(code: Code) -> set[Instruction]:
    """Return the instructions that read a uniform register which nothing has written, on any path to them."""
    successors, registers = _successors(code), [line.uniform_registers for line in code]
    written: dict[int, set[int]] = {0: set()}
    frontier = [0]
    while frontier:
        index = frontier.pop()
        after = written[index] | registers[index][1]
        for following in successors(index):
            if following not in written or after - written[following]:
                written[following] = written.get(following, set()) | after
                frontier.append(following)
    found = {code[index] for index, before in written.items() if registers[index][0] - before}
    return {line for line in found if line.name != "UPRMT"}  # Three bytes are packed with an undefined fourth.


def adds_of_one_half_twice(code: Code) -> set[Instruction]:
    """Return the upper halves of 64-bit uniform adds that read the same register as their lower halves did."""
    found, lower = set(), dict[str, int]()  # the register that each carry came from, while it keeps its value
    for line in code:
        upper = re.match(r"UR\d+, UR(\d+), .*(UP\d), !UPT", line.operands) if line.opcode == "UIADD3.X" else None
        if upper and lower.get(upper[2]) == int(upper[1]):
            found.add(line)
        if line.opcode == "UIADD3" and (add := re.match(r"UR\d+, (UP\d), (?:UR(\d+))?", line.operands)):
            lower[add[1]] = int(add[2] or -1)
        overwritten = line.uniform_registers[1]
        lower = {carry: register for carry, register in lower.items() if register not in overwritten}
    return found


def packed_adds_of_zero(code: Code) -> set[Instruction]:
    """Find the packed adds of zero. No compiler writes one on purpose, so each stands for a lost constant."""
    return {line for line in code if line.opcode == "VIADD.16x2" and line.operands.endswith((" 0x0", " RZ"))}
