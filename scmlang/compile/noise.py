"""Addressed noise: a unit's rank depends only on the seed, the noise's name and the unit's row."""

from __future__ import annotations

import hashlib
import math

import numpy as np
import torch

from scmlang.families.rank import Rank, UniformRank, WordRank
from scmlang.ir.nodes import Noise
from scmlang.ir.types import Shape


class NoiseStreams:
    """The noise of consecutive units. Each noise has a PCG64 stream of its own, which can start at any row."""

    def __init__(self, seed: int, first_row: int, batch: Shape, device: torch.device) -> None:
        self.seed, self.first_row, self.batch, self.device = seed, first_row, batch, device
        self.bits = np.random.PCG64(0)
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
            self.bits.advance(offset)
            return UniformRank(torch.from_numpy(self.generator.random(shape)).to(self.device), offset)
        skipped = offset % 2
        self.bits.advance(offset // 2)
        words = self.bits.random_raw((count + skipped + 1) // 2).view(np.int32)[skipped : skipped + count]
        words >>= 1
        return WordRank(torch.from_numpy(words.reshape(shape)).to(self.device), offset)
