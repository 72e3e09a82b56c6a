"""Independent, reproducible streams of random tensors."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from sbi_lens.runtime.devices import CPU

# SplitMix64 (Steele, Lea & Flood 2014), with its constants as signed integers.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_MIXES = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


class Random:
    """One stream for each seed, purpose and index, with the same values on every device.

    The draws come from NumPy because torch's CPU generator keeps only 32 bits of a seed, so
    among many thousands of blocks two would repeat each other.
    """

    def __init__(self, seed: int, purpose: str, index: int = 0, device: torch.device = CPU) -> None:
        key = (zlib.crc32(purpose.encode()), index)
        self.numpy = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
        self.device = device

    def normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self.numpy.standard_normal(shape, np.float32)).to(self.device)

    def uniform(self, *shape: int) -> Tensor:
        """In double precision, so that quantile functions reach far into the tails."""
        return torch.from_numpy(self.numpy.random(shape)).to(self.device)

    def permutation(self, n: int) -> Tensor:
        return torch.from_numpy(self.numpy.permutation(n)).to(self.device)

    def seeds(self, n: int) -> Tensor:
        """For `normal_fields`."""
        return torch.from_numpy(self.numpy.integers(-(2**63), 2**63, n)).to(self.device)

    def integer(self) -> int:
        """A seed for a library that has a generator of its own."""
        return int(self.numpy.integers(2**32))


def normal_fields(seeds: Tensor, size: int) -> Tensor:
    """A row of unit normals for each 64-bit seed, made on the seeds' device.

    Stores keep seeds in place of noise, so these values are part of their format: no library's
    generator promises the same ones in every version and on every device.
    """
    bits = seeds[:, None] + _STRIDE * torch.arange(1, (size + 1) // 2 + 1, device=seeds.device)
    for shift, factor in _MIXES:
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    first, second = bits.view(torch.int32).float().mul_(2.0**-31).chunk(2, -1)  # in -1 to 1
    length = first.abs().clamp_(min=2.0**-32).log_().mul_(-2).sqrt_()  # Box-Muller
    angle = second * math.pi
    return torch.cat([angle.cos().mul_(length), angle.sin_().mul_(length)], -1)[:, :size]
