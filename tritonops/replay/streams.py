"""Keeps memory that lasts from call to call safe when the calls come on different CUDA streams."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonops import _torch

Tensor = torch.Tensor


def is_capturing(tensor: Tensor) -> bool:
    """Whether the caller is capturing a graph of its own."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class StreamOrder:
    """Makes a stream wait for the others that have used some tensors, and tells the allocator that it uses them.

    While the stream stays the same, that costs one look-up. A capture cannot wait for outside work, and need not,
    since `torch.cuda.graph` has waited for the whole device.
    """

    def __init__(self) -> None:
        self._users: dict[int, torch.cuda.Stream] = {}  # since the last write, with the writer first

    def before_reading(self, tensors: Sequence[Tensor]) -> None:
        """Wait for the last write. Streams that only read do not wait for each other."""
        if tensors and tensors[0].is_cuda and (handle := _current_handle(tensors[0])) not in self._users:
            self._join(handle, tensors, list(self._users.values())[:1])

    def before_writing(self, tensors: Sequence[Tensor]) -> None:
        """Wait for the last write, and for every read since."""
        if tensors and tensors[0].is_cuda and list(self._users) != [handle := _current_handle(tensors[0])]:
            earlier, self._users = list(self._users.values()), {}
            self._join(handle, tensors, earlier)

    def _join(self, handle: int, tensors: Sequence[Tensor], earlier: list[torch.cuda.Stream]) -> None:
        if is_capturing(tensors[0]):
            return
        self._users[handle] = stream = torch.cuda.current_stream(tensors[0].device)
        for other in earlier:
            stream.wait_stream(other)
        for tensor in tensors:
            if tensor.is_cuda:
                tensor.record_stream(stream)


def _current_handle(tensor: Tensor) -> int:
    return _torch.current_stream_handle(tensor.get_device())
