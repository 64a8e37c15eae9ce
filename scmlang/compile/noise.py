"""Addressed noise: a unit's rank depends only on the seed, the noise's name and the unit's row."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import numpy as np
import torch

from scmlang.families.rank import Rank, UniformRank, WordRank
from scmlang.ir.nodes import Noise
from scmlang.ir.types import Shape

_UNUSED_SEED = np.random.SeedSequence(0)


class NoiseStreams:
    """The noise of consecutive units. Each noise has a PCG64 stream of its own, which can start at any row."""

    def __init__(self, seed: int, first_row: int, batch: Shape, device: torch.device) -> None:
        self.seed, self.first_row, self.batch, self.device = seed, first_row, batch, device
        self.on_cpu = device.type == "cpu"
        self.bits = np.random.PCG64(_UNUSED_SEED)
        self.generator = np.random.Generator(self.bits)

    def __call__(self, noise: Noise) -> Rank:
        if not (noise.coarse or noise.normal):
            return self.uniform(noise)
        shape = self.batch + noise.type.shape
        count, offset = math.prod(shape), self.first_row * noise.type.size
        # One word of the stream serves two units.
        self._seek(noise, offset // 2)
        words = self.bits.random_raw((count + offset % 2 + 1) // 2)
        pairs = (
            _normal_pairs(words) if noise.normal else np.right_shift(words.view(np.int32), 1, out=words.view(np.int32))
        )
        values = self._tensor(pairs[offset % 2 : offset % 2 + count].reshape(shape))
        return Rank(values, offset) if noise.normal else WordRank(values, offset)

    def uniform(self, noise: Noise) -> UniformRank:
        offset = self.first_row * noise.type.size
        self._seek(noise, offset)
        return UniformRank(self._tensor(self.generator.random(self.batch + noise.type.shape)), offset)

    def _seek(self, noise: Noise, word: int) -> None:
        address = f"{self.seed}\x1f{noise.owner}\x1f{noise.slot}".encode(errors="surrogatepass")
        key = int.from_bytes(hashlib.blake2b(address, digest_size=32).digest(), "little")
        state = {"state": key >> 128, "inc": key % 2**128 | 1}
        self.bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}  # type: ignore[typeddict-item]
        if word:
            self.bits.advance(word)

    def _tensor(self, values: np.ndarray[Any, Any]) -> torch.Tensor:
        return torch.from_numpy(values) if self.on_cpu else torch.from_numpy(values).to(self.device)


def _normal_pairs(words: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Box and Muller's transform, with 24 bits of each word for the angle and 40 for the radius."""
    angle = words.astype(np.int32)
    angle <<= 8
    turn = np.multiply(angle, np.float32(math.pi / 2**31), dtype=np.float32)
    turn += np.float32(math.pi / 2**24)
    words >>= np.uint64(24)
    radius = np.add(words.view(np.int64), 0.5)
    radius *= 2.0**-40
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    pairs = np.empty(2 * len(words))
    np.multiply(radius, np.cos(turn), out=pairs[::2])
    np.multiply(radius, np.sin(turn, out=turn), out=pairs[1::2])
    return pairs
