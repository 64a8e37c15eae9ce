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
        shape = self.batch + noise.type.shape
        count, offset = math.prod(shape), self.first_row * noise.type.size
        address = f"{self.seed}\x1f{noise.owner}\x1f{noise.slot}".encode(errors="surrogatepass")
        key = int.from_bytes(hashlib.blake2b(address, digest_size=32).digest(), "little")
        self.bits.state = {
            "bit_generator": "PCG64",
            "state": {"state": key >> 128, "inc": key % 2**128 | 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        if not noise.coarse:
            if offset:
                self.bits.advance(offset)
            return UniformRank(self._tensor(self.generator.random(shape)), offset)
        skipped = offset % 2
        self.bits.advance(offset // 2)
        words = self.bits.random_raw((count + skipped + 1) // 2).view(np.int32)[skipped : skipped + count]
        words >>= 1
        return WordRank(self._tensor(words.reshape(shape)), offset)

    def _tensor(self, values: np.ndarray[Any, Any]) -> torch.Tensor:
        return torch.from_numpy(values) if self.on_cpu else torch.from_numpy(values).to(self.device)
