"""Independent, reproducible streams of random tensors."""

import zlib

import numpy as np
import torch
from torch import Tensor

from sbi_lens.engine.devices import CPU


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

    def integer(self) -> int:
        """A seed for a library that has a generator of its own."""
        return int(self.numpy.integers(2**32))
