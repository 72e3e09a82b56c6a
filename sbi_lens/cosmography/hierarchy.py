"""The likelihood of H0 and the lens population, given each lens's kernels.

Sheets of mass multiply a lens's delays and its squared dispersion alike, by lambda (1 - kappa_ext).
Within a kernel all is linear in that factor and in the slope, so both integrate as Gaussians.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.special import log_ndtr

from sbi_lens.cosmography.evidence import LOG_ANISOTROPIES, Evidence
from sbi_lens.inference.priors import Prior, normal_log_prob
from sbi_lens.physics.distances import source_distance_ratio, time_delay_distance
from sbi_lens.runtime.columns import Columns, batch_pixels, n_rows, split, take
from sbi_lens.runtime.devices import CPU

_REWEIGHTED = ("theta_e", "ellipticity", "shear")
_PADDING = -1e9
_PULLS, _SHARES = (torch.from_numpy(x).float() for x in np.polynomial.hermite_e.hermegauss(5))


@dataclass(frozen=True)
class Hierarchy:
    """A term counts if its parameters are among those given: no `mu_lambda` means power laws."""

    lenses: Columns  # (lens, 1) or (lens, kernel); zero where a lens lacks the quantity

    @classmethod
    def of(cls, evidence: list[Evidence]) -> "Hierarchy":
        own, each = zip(*(lens.kernels() for lens in evidence), strict=True)
        columns = Columns()
        for name in {name for lens in own for name in lens} - {"anisotropy_curve"}:
            columns[name] = torch.tensor([float(lens.get(name, 0.0)) for lens in own])[:, None]
        for name in {name for lens in each for name in lens}:
            rows = [lens.get(name, 0 * lens["log_weight"]).float() for lens in each]
            columns[name] = pad_sequence(rows, True, _PADDING * (name == "log_weight"))
        columns["anisotropy_curve"] = torch.stack([lens["anisotropy_curve"] for lens in own])
        return cls(columns | {"weight": torch.ones(len(evidence), 1)})

    def __len__(self) -> int:
        return n_rows(self.lenses)

    def __call__(self, hyper: Columns) -> Iterator[Tensor]:
        for lenses, terms in self.kernel_terms(hyper):
            yield terms.logsumexp(-1).double() @ lenses["weight"][:, 0].double()

    def kernel_terms(self, hyper: Columns) -> Iterator[tuple[Columns, Tensor]]:
        """For some lenses at a time: log likelihoods of shape (row of hyper, lens, kernel)."""
        rows = {name: values.float()[:, None, None] for name, values in hyper.items()}
        for lenses in self._parts(n_rows(hyper)):
            yield lenses, _log_terms(rows, lenses)

    def shared(self, values: Columns) -> Tensor:
        return 0 * next(iter(values.values()))

    def scores(self, prior: Prior, latent: np.ndarray) -> np.ndarray:
        parts = []
        for lenses in self._parts(1):
            each = torch.tensor(latent).repeat(n_rows(lenses), 1).requires_grad_()
            hyper = {name: v.float()[None, :, None] for name, v in prior.from_normal(each).items()}
            values = _log_terms(hyper, lenses).logsumexp(-1)[0] * lenses["weight"][:, 0]
            slopes = torch.autograd.grad(values.sum(), each)[0]
            parts.append(torch.column_stack([values.detach(), slopes]))
        return torch.cat(parts).numpy()

    def subset(self, rows: np.ndarray, weights: np.ndarray) -> "Hierarchy":
        lenses = take(self.lenses, torch.tensor(rows))
        return replace(self, lenses=lenses | {"weight": torch.tensor(weights).float()[:, None]})

    def _parts(self, rows: int) -> Iterator[Columns]:
        kernels = self.lenses["log_weight"].shape[1]
        return split(self.lenses, max(batch_pixels(CPU) // (rows * kernels), 1))


def _log_terms(hyper: Columns, columns: Columns) -> Tensor:
    lenses = defaultdict(lambda: torch.zeros(1, 1), columns)
    total = lenses["log_weight"] + 0 * hyper["omega_m"]
    shift, spread = torch.zeros(()), lenses["kernel_variance"]  # of the slope within a kernel
    if "mu_slope" in hyper:
        # The small constant keeps lenses that have no slope finite.
        freed, scatter = lenses["freed_variance"] + 1e-12, hyper["sigma_slope"] ** 2
        centres = lenses["slope"] + lenses["slope_shift"]
        apart = (hyper["mu_slope"] - centres) * lenses["has_slope"]
        variance = freed + scatter
        total = total + lenses["slope_weight"] - 0.5 * lenses["has_slope"] * variance.log()
        total = torch.addcmul(total, apart.square(), -0.5 / variance)
        shift = torch.addcmul(lenses["slope_shift"], apart, freed / variance)
        spread = freed * scatter / variance
    for name in (name for name in _REWEIGHTED if f"mu_{name}" in hyper):
        mean, sigma = hyper[f"mu_{name}"], hyper[f"sigma_{name}"]
        density = normal_log_prob(lenses[name], mean, sigma) - log_ndtr(mean / sigma)
        total = total + lenses[f"has_{name}"] * (density - lenses[f"{name}_prior"])

    # The mean and the relative variance of the sheet. 1 / (1 - kappa_ext) is Gaussian.
    outside = 1 - lenses["kappa_ext"]
    unsure = (lenses["kappa_ext_err"] / outside) ** 2
    sheet = outside * (1 + unsure)
    if "mu_lambda" in hyper:
        sheet = sheet * hyper["mu_lambda"]
        unsure = unsure + (hyper["sigma_lambda"] / hyper["mu_lambda"]) ** 2
    redshifts = lenses["z_lens"], lenses["z_source"]

    miss = torch.zeros(())
    variance = torch.ones(())
    delay = torch.zeros(())
    delay_trend = 0.0 * spread
    if "h0" in hyper and lenses["timed"].any():
        distance = sheet * time_delay_distance(*redshifts, 1.0, hyper["omega_m"]) / hyper["h0"]
        delay_trend = distance * lenses["lag_trend"]
        delay = torch.addcmul(distance * lenses["lag"], delay_trend, shift)
        miss = lenses["delay"] - delay
        known = 1 + distance**2 * lenses["lag_variance"] + delay_trend**2 * spread
        variance = torch.addcmul(known, delay.square(), unsure)
        total = total - 0.5 * torch.addcdiv(variance.log(), miss.square(), variance)
    if "mu_lambda" in hyper and lenses["has_dispersion"].any():
        factor, anisotropy_variance = _anisotropy(hyper, lenses["anisotropy_curve"])
        factor = factor * torch.sqrt(sheet * source_distance_ratio(*redshifts, hyper["omega_m"]))
        trend = lenses["dispersion_trend"]
        expected = factor * (1 - unsure / 8) * lenses["dispersion"] * (1 + trend * shift)
        shared = expected * (delay_trend * trend * spread + delay * unsure / 2)
        scatter = expected.square() * (trend**2 * spread + unsure / 4 + anisotropy_variance)
        error = lenses["sigma_v_err"].where(lenses["has_dispersion"] > 0, 1.0)
        gain = shared / variance
        left = error**2 + scatter - gain * shared
        miss = lenses["sigma_v"] - expected - gain * miss
        total = total - 0.5 * torch.addcdiv(left.log(), miss.square(), left)
    return total


def _anisotropy(hyper: Columns, curves: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and relative variance of the factor by which anisotropy changes each dispersion."""
    logs = hyper["mu_anisotropy"] + hyper["sigma_anisotropy"] * _PULLS
    step = LOG_ANISOTROPIES[1] - LOG_ANISOTROPIES[0]
    places = ((logs - LOG_ANISOTROPIES[0]) / step).clamp(0, len(LOG_ANISOTROPIES) - 1.001)
    lens, cell = torch.arange(len(curves))[:, None], places.long()
    factors = torch.lerp(curves[lens, cell], curves[lens, cell + 1], places - cell).clamp(min=1e-3)
    shares = _SHARES / math.sqrt(2 * math.pi)
    mean = (factors * shares).sum(-1, keepdim=True)
    return mean, ((factors / mean - 1) ** 2 * shares).sum(-1, keepdim=True)
