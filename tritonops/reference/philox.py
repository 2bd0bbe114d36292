"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) in numpy, with the counters that the kernels use."""

from __future__ import annotations

import numpy as np
import torch

_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_CHUNK = 2**14  # counters at a time, so that the rounds run in the processor's cache


def _halves(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return words.astype(np.uint32), (words >> np.uint64(32)).astype(np.uint32)


def philox(seed: int, counters: np.ndarray, stream: int) -> np.ndarray:
    """Four words for each uint64 counter."""
    a, b = _halves(counters)
    c, d = np.full_like(a, stream), np.zeros_like(a)
    for step in range(10):
        keys = [np.uint32(((seed >> 32 * half) + step * _KEY_STEPS[half]) % 2**32) for half in (0, 1)]
        low_a, high_a = _halves(np.multiply(a, _MULTIPLIERS[0], dtype=np.uint64))
        low_c, high_c = _halves(np.multiply(c, _MULTIPLIERS[1], dtype=np.uint64))
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
    return np.stack([a, b, c, d], axis=-1)


def uniform(seed: int, count: int, stream: int) -> torch.Tensor:
    """The float32 numbers in [0, 1) of the positions below `count`."""
    values = np.empty((-(-count // 4), 4), np.float32)
    for first in range(0, len(values), _CHUNK):
        counters = np.arange(first, min(first + _CHUNK, len(values)), dtype=np.uint64)
        values[first : first + _CHUNK] = philox(seed, counters, stream) >> 8
    values *= np.float32(2**-24)
    return torch.from_numpy(values.reshape(-1)[:count])
