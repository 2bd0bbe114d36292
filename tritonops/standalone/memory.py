"""Where each buffer of an inference lies on the GPU, and the file that holds its constants."""

from __future__ import annotations

from typing import NamedTuple

from tritonops.geometry import round_up, span
from tritonops.replay.tape import Buffer, Tape, View
from tritonops.standalone.tracing import Constant, Inference

_ALIGNMENT = 256  # as the driver aligns an allocation


class Address(NamedTuple):
    region: str  # as plan.h spells it
    offset: int  # in bytes


class Region(NamedTuple):
    """One allocation on the GPU, which starts with `content`."""

    content: bytes
    size: int


class Memory(NamedTuple):
    addresses: dict[Buffer, Address]  # of the start of each buffer's storage
    weights: Region  # the constants that every call reads, and the results of the preparation
    staging: Region  # what only the preparation needs, which is freed afterwards
    arena: Region  # the activations

    def address_of(self, view: View) -> Address:
        region, offset = self.addresses[view.buffer]
        return Address(region, offset + (view.buffer.start + view.offset) * view.buffer.dtype.itemsize)


def _size(buffer: Buffer) -> int:
    return round_up(span(buffer.shape, buffer.strides) * buffer.dtype.itemsize, _ALIGNMENT)


def lifetimes(tape: Tape) -> dict[Buffer, range]:
    """Map each buffer to the steps from its first use to its last."""
    found: dict[Buffer, range] = {}
    for place, step in enumerate(tape.steps):
        for view in step.views:
            found[view.buffer] = range(found[view.buffer].start if view.buffer in found else place, place + 1)
    return found


def packed(lives: dict[Buffer, range]) -> dict[Buffer, int]:
    """Give each buffer the lowest offset that is free for all its life, the largest buffers first."""
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=_size, reverse=True):
        life, offset = lives[buffer], 0
        rivals = [other for other in offsets if lives[other].start < life.stop and life.start < lives[other].stop]
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + _size(buffer) <= offsets[other]:
                break
            offset = max(offset, offsets[other] + _size(other))
        offsets[buffer] = offset
    return offsets


def plan_memory(inference: Inference) -> Memory:
    addresses = {buffer: Address(f"INPUT + {number}", 0) for number, buffer in enumerate(inference.inputs)}
    addresses |= {buffer: Address(f"OUTPUT + {number}", 0) for number, buffer in enumerate(inference.output_buffers)}

    def region(name: str, lives: dict[Buffer, range]) -> Region:
        """Place those of these buffers that have no address yet: the constants in turn, and the others after them."""
        content, stored = bytearray(), dict[Constant, int]()
        for buffer in lives:
            if (constant := inference.constants.get(buffer)) and buffer not in addresses:
                if constant not in stored:
                    content += bytes(-len(content) % _ALIGNMENT + constant.misalignment)
                    stored[constant] = len(content)
                    content += constant.content
                addresses[buffer] = Address(name, stored[constant])
        start = round_up(len(content), _ALIGNMENT)
        offsets = packed({buffer: life for buffer, life in lives.items() if buffer not in addresses})
        addresses.update({buffer: Address(name, start + offset) for buffer, offset in offsets.items()})
        return Region(bytes(content), start + max((at + _size(buffer) for buffer, at in offsets.items()), default=0))

    lives, lasting = lifetimes(inference.tape), set(inference.tape.inputs)
    weights = region("WEIGHTS", {buffer: range(1) for buffer in lives if buffer in lasting})
    return Memory(addresses, weights, region("STAGING", lifetimes(inference.preparation)), region("ARENA", lives))
