"""Reading the machine code (SASS) of a kernel that was compiled for an NVIDIA target."""

from __future__ import annotations

import functools
import math
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import triton

# For Blackwell, notes on scheduling may follow the operands, each after an & or a ?.
_LINE = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([\w.]+)\s*([^;&?]*)[^;]*;", re.MULTILINE)
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
_PAIRS = ("CS2R", "DADD", "DMUL", "DFMA")  # these write two registers
_WITHOUT_RESULT = ("BAR", "WARPSYNC", "NANOSLEEP")  # these read their first operand


class Instruction(NamedTuple):
    address: int
    opcode: str  # with its modifiers, as in LDG.E.128
    operands: str
    predicated: bool

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def is_mma(self) -> bool:
        return self.name.endswith("MMA")

    @property
    def access_bytes(self) -> int:
        """How many bytes one thread moves, if this is a load or a store of global memory; else 0."""
        if self.name not in ("LDG", "STG", "LDGSTS"):
            return 0
        return next((_ACCESS_BYTES[part] for part in self.opcode.split(".") if part in _ACCESS_BYTES), 4)

    @property
    def destination(self) -> int | None:
        """The address that a branch goes to, or None for any other instruction."""
        return int(self.operands.rpartition("0x")[2], 16) if self.name == "BRA" else None

    @property
    def falls_through(self) -> bool:
        """Whether the next instruction can follow this one."""
        return self.opcode not in ("BRA", "EXIT") or self.predicated or "P" in self.operands

    @property
    def written(self) -> range:
        """The numbers of the registers that it writes."""
        # These name a predicate that they set before the register. A comparison names predicates alone.
        skipped = r"(?:U?P\w+, )?" if self.name in ("SHFL", "LOP3", "ATOMG", "ATOMS") else ""
        if not (first := re.match(skipped + r"R(\d+)", self.operands)):
            return range(0)
        parts, count = self.opcode.split("."), 1
        if self.name == "HGMMA":
            count = int(parts[1].split("x")[1]) // 2
        elif "128" in parts or (self.name == "LDSM" and parts[-1] == "4"):
            count = 4
        elif {"64", "WIDE", "F64"} & set(parts) or self.name in _PAIRS or (self.name == "LDSM" and parts[-1] == "2"):
            count = 2
        return range(int(first[1]), int(first[1]) + count)

    @property
    def uniform_registers(self) -> tuple[set[int], set[int]]:
        """The numbers of the uniform registers, which a whole warp shares, that it reads and that it writes."""
        skipped = r"(?:U?P\w+, )?" if self.name in ("R2UR", "ULOP3", "ELECT") else ""
        result = None if self.name in _WITHOUT_RESULT else re.match(skipped + r"UR(\d+)", self.operands)
        width = 2 if {"64", "WIDE"} & set(self.opcode.split(".")) else 1
        read = set()
        for found in re.finditer(r"(gdesc\[)?UR(\d+)", self.operands[result.end() if result else 0 :]):
            # A matmul's descriptors are two pairs. A left operand in registers does without the first.
            span = range(2 if self.left_registers else 0, 4) if found[1] else range(1 + (self.opcode == "UIADD3.64"))
            read |= {int(found[2]) + offset for offset in span}
        return read, {int(result[1]) + offset for offset in range(width)} if result else set()

    @property
    def left_registers(self) -> range:
        """The registers that hold the left operand of a warpgroup matmul, unless that is in shared memory."""
        left = re.match(r"R\d+, R(\d+),", self.operands) if self.name == "HGMMA" else None
        return range(int(left[1]), int(left[1]) + 4) if left else range(0)


Code = Sequence[Instruction]


def _run_tool(tool: Any, content: bytes, suffix: str, *flags: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"kernel{suffix}")
        source.write_bytes(content)
        environment = {**os.environ, "NVDISASM_PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
        done = subprocess.run(
            [tool.path, *flags, source.name], cwd=folder, env=environment, capture_output=True, text=True, check=True
        )
    return done.stdout + done.stderr


@functools.lru_cache(maxsize=64)
def instructions(kernel: Any) -> Code:
    listing = _run_tool(triton.knobs.nvidia.cuobjdump, kernel.asm["cubin"], ".cubin", "-sass")
    return [
        Instruction(int(address, 16), opcode, operands.strip(), bool(predicate))
        for address, predicate, opcode, operands in _LINE.findall(listing)
    ]


@functools.lru_cache(maxsize=64)
def resources(kernel: Any) -> dict[str, int]:
    """Return the registers ("REG") and the bytes of stack ("STACK") per thread, among others."""
    usage = _run_tool(triton.knobs.nvidia.cuobjdump, kernel.asm["cubin"], ".cubin", "-res-usage")
    return {name: int(value) for name, value in re.findall(r"\b([A-Z]+):(\d+)", usage)}


@functools.lru_cache(maxsize=64)
def assembler_log(kernel: Any) -> str:
    """Return what `ptxas -v` says about an sm_90 kernel. Triton throws this away."""
    from triton.backends.nvidia.compiler import get_ptxas  # it ships two, and which serves sm_90 varies

    return _run_tool(get_ptxas(90), kernel.asm["ptx"].encode(), ".ptx", "-v", "--gpu-name=sm_90a")


def loops(code: Code) -> list[Code]:
    """Return the body of every loop, shortest first."""
    # Waits on a barrier are retried from blocks after the last EXIT, whose jumps back are not loops.
    end = max(line.address for line in code if line.name == "EXIT")
    jumps = [(line.destination, line.address) for line in code if line.destination is not None and line.address < end]
    bodies = [[line for line in code if start <= line.address <= stop] for start, stop in jumps if start < stop]
    return sorted(bodies, key=len)


def main_loop(code: Code, is_work: Callable[[Instruction], bool] = lambda line: line.is_mma) -> Code:
    """Return the innermost loop that holds work, by default tensor-core work. Without such a loop, the whole kernel."""
    return next((body for body in loops(code) if any(map(is_work, body))), code)


def steady_path(body: Code) -> Code:
    """Return the shortest way through a loop that meets all its tensor-core work: in a persistent loop, no epilogue."""
    position = {line.address: index for index, line in enumerate(body)}
    cost, following = [0.0] * (len(body) + 1), [0] * len(body)
    for index in reversed(range(len(body))):
        line = body[index]
        jump = position.get(line.destination or -1, -1)
        choices = [jump] if jump > index else []
        if not choices or line.falls_through:
            choices.append(index + 1)
        following[index] = min(choices, key=cost.__getitem__)
        cost[index] = cost[following[index]] + (-len(body) if line.is_mma else 1)
    path, index = [], 0
    while index < len(body):
        path.append(body[index])
        index = following[index]
    return path


def tensor_core_cycles(code: Code) -> float:
    """Count the tensor cores' cycles, as N / 2 for each HGMMA.64xNxK. With none, return NaN."""
    widths = [int(line.opcode.split("x")[1]) for line in code if line.name == "HGMMA" and "gdesc" in line.operands]
    return sum(widths) / 2 or math.nan
