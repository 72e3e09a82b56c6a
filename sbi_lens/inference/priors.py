"""Named, independent distributions that can be written in TOML or JSON."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Self

import torch
from pydantic import Discriminator, PositiveFloat, Tag, model_validator
from torch import Tensor
from torch.special import ndtr, ndtri

from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.settings import Settings


def normal_log_prob(x: Tensor, mean: Tensor | float, sigma: Tensor) -> Tensor:
    return -0.5 * ((x - mean) / sigma) ** 2 - torch.log(math.sqrt(2 * math.pi) * sigma)


class Distribution(Settings):
    @property
    @abstractmethod
    def bounds(self) -> tuple[float, float]: ...

    @abstractmethod
    def quantile(self, share: Tensor) -> Tensor: ...

    @abstractmethod
    def cdf(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def log_prob(self, x: Tensor) -> Tensor: ...

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.bounds[0] >= self.bounds[1]:
            raise ValueError("the lower limit must come first, and be below the upper one")
        return self


class Uniform(Distribution):
    uniform: tuple[float, float]

    @property
    def bounds(self) -> tuple[float, float]:
        return self.uniform

    def quantile(self, share: Tensor) -> Tensor:
        low, high = self.uniform
        return low + (high - low) * share

    def cdf(self, x: Tensor) -> Tensor:
        low, high = self.uniform
        return ((x - low) / (high - low)).clamp(0, 1)

    def log_prob(self, x: Tensor) -> Tensor:
        low, high = self.uniform
        return torch.log(((x >= low) & (x <= high)).to(x) / (high - low))

    def __str__(self) -> str:
        return "U({:g}, {:g})".format(*self.uniform)


def uniform(low: float, high: float) -> Uniform:
    return Uniform(uniform=(low, high))


class LogUniform(Distribution):
    log_uniform: tuple[PositiveFloat, PositiveFloat]

    @property
    def bounds(self) -> tuple[float, float]:
        return self.log_uniform

    @property
    def _of_log(self) -> Uniform:
        return Uniform(uniform=(math.log(self.bounds[0]), math.log(self.bounds[1])))

    def quantile(self, share: Tensor) -> Tensor:
        return self._of_log.quantile(share).exp()

    def cdf(self, x: Tensor) -> Tensor:
        return self._of_log.cdf(x.clamp(min=0).log())

    def log_prob(self, x: Tensor) -> Tensor:
        log_x = x.clamp(min=self.bounds[0] / 2).log()
        return self._of_log.log_prob(log_x) - log_x

    def __str__(self) -> str:
        return "log-U({:g}, {:g})".format(*self.log_uniform)


class Normal(Distribution):
    normal: tuple[float, PositiveFloat]  # mean and standard deviation

    @property
    def bounds(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def quantile(self, share: Tensor) -> Tensor:
        return self.normal[0] + self.normal[1] * ndtri(share.clamp(1e-15, 1 - 1e-15))

    def cdf(self, x: Tensor) -> Tensor:
        return ndtr((x - self.normal[0]) / self.normal[1])

    def log_prob(self, x: Tensor) -> Tensor:
        return normal_log_prob(x, self.normal[0], x.new_tensor(self.normal[1]))

    def __str__(self) -> str:
        return "N({:g}, {:g})".format(*self.normal)


class TruncatedNormal(Distribution):
    truncated_normal: tuple[float, PositiveFloat, float, float]  # mean, sigma, low, high

    @property
    def bounds(self) -> tuple[float, float]:
        return self.truncated_normal[2:]

    @property
    def _whole(self) -> Normal:
        return Normal(normal=self.truncated_normal[:2])

    @property
    def _kept(self) -> Uniform:
        low, high = self._whole.cdf(torch.tensor(self.bounds, dtype=torch.float64)).tolist()
        return Uniform(uniform=(low, high))

    def quantile(self, share: Tensor) -> Tensor:
        return self._whole.quantile(self._kept.quantile(share))

    def cdf(self, x: Tensor) -> Tensor:
        return self._kept.cdf(self._whole.cdf(x))

    def log_prob(self, x: Tensor) -> Tensor:
        (low, high), (first, last) = self.bounds, self._kept.bounds
        return self._whole.log_prob(x) + torch.log(
            ((x >= low) & (x <= high)).to(x) / (last - first)
        )

    def __str__(self) -> str:
        return "N({:g}, {:g}) within {:g} to {:g}".format(*self.truncated_normal)


class Rayleigh(Distribution):
    """The length of a vector whose two components are normal about zero, up to a limit."""

    rayleigh: tuple[PositiveFloat, PositiveFloat]  # each component's sigma, and the limit

    @property
    def bounds(self) -> tuple[float, float]:
        return 0.0, self.rayleigh[1]

    @property
    def _kept(self) -> float:
        return -math.expm1(-0.5 * (self.rayleigh[1] / self.rayleigh[0]) ** 2)

    def quantile(self, share: Tensor) -> Tensor:
        return self.rayleigh[0] * torch.sqrt(-2 * torch.log1p(-self._kept * share))

    def cdf(self, x: Tensor) -> Tensor:
        return -torch.expm1(-0.5 * (x.clamp(*self.bounds) / self.rayleigh[0]) ** 2) / self._kept

    def log_prob(self, x: Tensor) -> Tensor:
        sigma, limit = self.rayleigh
        inside = x.clamp(min=0) * (x <= limit)
        return torch.log(inside / (sigma**2 * self._kept)) - 0.5 * (x / sigma) ** 2

    def __str__(self) -> str:
        return "Rayleigh({:g}) up to {:g}".format(*self.rayleigh)


def _kind(value: Any) -> str | None:
    keys = type(value).model_fields if isinstance(value, Distribution) else value
    if isinstance(keys, list | tuple):
        return None
    return f"<{next(iter(keys), None)}>" if isinstance(keys, dict) else "<number>"


# A number is held fixed.
Variable = Annotated[
    Annotated[float, Tag("<number>")]
    | Annotated[Uniform, Tag("<uniform>")]
    | Annotated[LogUniform, Tag("<log_uniform>")]
    | Annotated[Normal, Tag("<normal>")]
    | Annotated[TruncatedNormal, Tag("<truncated_normal>")]
    | Annotated[Rayleigh, Tag("<rayleigh>")],
    Discriminator(
        _kind,
        custom_error_type="distribution",
        custom_error_message="Write a number, { uniform = [low, high] }, "
        "{ log_uniform = [low, high] }, { normal = [mean, sigma] }, "
        "{ truncated_normal = [mean, sigma, low, high] } or { rayleigh = [sigma, high] }",
    ),
]


def bounds(variable: Variable) -> tuple[float, float]:
    return variable.bounds if isinstance(variable, Distribution) else (variable, variable)


def draw(variable: Variable, random: Random, n: int, above: Tensor | float | None = None) -> Tensor:
    """n values in single precision, from the part of the distribution above a limit if given."""
    if not isinstance(variable, Distribution):
        return torch.full((n,), variable, device=random.device)
    share = random.uniform(n)
    if above is not None:
        share = torch.lerp(
            variable.cdf(torch.as_tensor(above).to(share)), share.new_ones(()), share
        )
    return variable.quantile(share).float()


class Prior:
    """Independent named variables, some of which may be fixed."""

    def __init__(self, variables: Mapping[str, Variable]) -> None:
        self.variables = dict(variables)
        self.free = {name: v for name, v in variables.items() if isinstance(v, Distribution)}

    def sample(self, random: Random, n: int) -> Columns:
        return {name: draw(variable, random, n) for name, variable in self.variables.items()}

    def log_prob(self, values: Columns) -> Tensor:
        return torch.stack([free.log_prob(values[name]) for name, free in self.free.items()]).sum(0)

    def complete(self, values: Columns) -> Columns:
        """The given columns, with one more for each fixed variable."""
        like = next(iter(values.values()))
        fixed = {name: v for name, v in self.variables.items() if not isinstance(v, Distribution)}
        return values | {name: torch.full_like(like, value) for name, value in fixed.items()}

    def from_normal(self, latent: Tensor) -> Columns:
        """All variables, from rows of the space in which the prior is a unit normal.

        Samplers work there: it has no edges, and what the data leave open is exactly Gaussian.
        """
        shares = zip(self.free.items(), ndtr(latent).unbind(-1), strict=True)
        return self.complete({name: free.quantile(share) for (name, free), share in shares})

    def to_normal(self, values: Columns) -> Tensor:
        shares = torch.stack([free.cdf(values[name]) for name, free in self.free.items()], -1)
        return ndtri(shares.clamp(1e-12, 1 - 1e-12))
