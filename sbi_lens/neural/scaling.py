"""Numbers of any size and range, brought to what a network can take."""

import math

import torch
from torch import Tensor, nn


def flat(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).double()


class Compression(nn.Module):
    """y = (asinh((x - middle) / knee) - mean) / sigma, for each element.

    With `logarithmic`, the middle is 0 and the knee is among the smallest values, so y is linear in
    log x over any number of decades. Otherwise only the tails are compressed.
    """

    middle: Tensor
    knee: Tensor
    mean: Tensor
    sigma: Tensor

    def __init__(self, examples: Tensor, logarithmic: Tensor | bool) -> None:
        super().__init__()
        values, logs = flat(examples), torch.as_tensor(logarithmic)
        middle = values.nanmedian(0).values.nan_to_num(0.0, 0.0, 0.0) * ~logs
        apart = (values - middle).abs()
        apart = apart.where(apart > 0, torch.nan)
        knee = apart.nanquantile(0.03, 0).where(logs, 3 * apart.nanmedian(0).values)
        self.register_buffer("middle", middle)
        self.register_buffer("knee", knee.nan_to_num(1.0, 1.0))
        compressed = ((values - middle) / self.knee).asinh()
        compressed = compressed.where(compressed.isfinite(), torch.nan)
        mean = compressed.nanmean(0)
        self.register_buffer("mean", mean.nan_to_num(0.0))
        sigma = (compressed - mean).square().nanmean(0).sqrt()
        self.register_buffer("sigma", sigma.where(sigma > 1e-6, 1.0))

    @classmethod
    def suited(cls, examples: Tensor) -> "Compression":
        """Logarithmic for the elements whose large values are many times the usual ones."""
        values = flat(examples)
        apart = (values - values.nanmedian(0).values).abs()
        usual, far = apart.nanquantile(values.new_tensor([0.5, 0.95]), 0)
        return cls(examples, far > 30 * usual)

    def forward(self, values: Tensor) -> Tensor:
        return (
            (((flat(values) - self.middle) / self.knee).asinh() - self.mean) / self.sigma
        ).float()

    def log_slope(self, values: Tensor) -> Tensor:
        """ln dy / dx, summed over the elements."""
        return -torch.log(self.sigma * torch.hypot(flat(values) - self.middle, self.knee)).sum(1)

    def inverse(self, scaled: Tensor) -> Tensor:
        return self.middle + self.knee * torch.sinh(scaled * self.sigma + self.mean)


class Numbers(nn.Linear):
    """Each is scaled by its usual range, with compressed tails, and marked if it is absent.

    With `decades` it is also shown by its logarithm, in which small values stay apart.
    """

    middle: Tensor
    spread: Tensor

    def __init__(self, examples: Tensor, width: int, decades: bool = True) -> None:
        super().__init__((2 + decades) * math.prod(examples.shape[1:]), width)
        usual = Compression(examples, False)
        self.register_buffer("middle", usual.middle)
        self.register_buffer("spread", usual.knee)
        self.logarithm = Compression.suited(examples) if decades else None

    def forward(self, values: Tensor) -> Tensor:
        scaled = 2 * ((flat(values) - self.middle) / self.spread).asinh().float()
        parts = [scaled, ~scaled.isfinite(), *([self.logarithm(values)] if self.logarithm else [])]
        return super().forward(torch.cat(parts, 1).nan_to_num(0.0, 0.0, 0.0))
