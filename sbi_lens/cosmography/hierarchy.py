"""The likelihood of H0 and the lens population, given each lens's kernels.

Sheets of mass multiply a lens's delays and its squared dispersion alike, by lambda (1 - kappa_ext).
Within a kernel, delays and dispersions y are linear in three Gaussian unknowns u of the lens: its
slope, that factor and its anisotropy. With y = m + G u + noise, u of covariance P and noise of
covariance N, the kernel's likelihood is the Gaussian N(y; m, G P G^T + N).
A dispersion goes as the factor's root, and so is linearised where the lens's own data put that.
"""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr

from sbi_lens.cosmography.constraints import LensConstraints, gaussian_kernels
from sbi_lens.cosmography.hyper import ORBITS
from sbi_lens.cosmography.kinematics import ANISOTROPIES
from sbi_lens.inference.hierarchy import NO_WEIGHT, Hierarchy
from sbi_lens.inference.kalman import Kalman
from sbi_lens.inference.priors import normal_log_prob
from sbi_lens.physics.distances import Cosmology
from sbi_lens.physics.jeans import Anisotropy
from sbi_lens.runtime.columns import Columns

# The lenses at which a network's shared error equals their statistical one, from its biases on
# mocks: of slopes; of distances; and of distances where the lenses are just as a config says.
SHARED_BY = {"slopes": 150, "distances": 30, "known lenses": 2500}
_MANY_GAUSSIANS = 2000
_REWEIGHTED = ("theta_e", "ellipticity", "shear")
_PULLS, _SHARES = (torch.from_numpy(x).float() for x in np.polynomial.hermite_e.hermegauss(5))


def hierarchy_of(
    constraints: list[LensConstraints], anisotropy: Anisotropy, known: bool = False
) -> Hierarchy:
    """A term counts if its parameters are among those given: no `mu_lambda` means power laws.

    Its nodes are the lenses' kernels, with zeros where a lens lacks a quantity. `known` is
    `JointPrior.knows_the_lenses`.
    """
    bulk, columns = defaultdict(list), Columns()
    for row, lens in enumerate(constraints):
        if lens.gaussian and not lens.draws:
            bulk[lens.gaussian.among].append(row)
    # Every lens has room for as many kernels as any other.
    single = sum(map(len, bulk.values())) > _MANY_GAUSSIANS
    parts = [
        (rows, gaussian_kernels(among, [constraints[row] for row in rows]))
        for among, rows in bulk.items()
    ]
    parts += [
        ([row], {name: values[None] for name, values in lens.kernels(anisotropy, single).items()})
        for row, lens in enumerate(constraints)
        if lens.draws or not lens.gaussian
    ]
    counts = torch.zeros(len(constraints), dtype=torch.long)
    for rows, part in parts:
        counts[rows] = part["log_weight"].shape[1]
    for name in {name for _, part in parts for name in part}:
        given = [(rows, part[name].float()) for rows, part in parts if name in part]
        kernels, *rest = np.max([values.shape[1:] for _, values in given], 0).tolist()
        kernels = int(counts.max()) if kernels > 1 else 1
        columns[name] = table = torch.zeros(len(constraints), kernels, *rest)
        for rows, values in given:  # spare kernels repeat the last, and have no weight
            padded = values[:, torch.arange(kernels).clamp(max=values.shape[1] - 1)]
            corner: Any = (..., *map(slice, values.shape[2:]))
            table[corner][rows] = padded
    columns["log_weight"][torch.arange(int(counts.max())) >= counts[:, None]] = NO_WEIGHT
    apertures = columns["whitening"].shape[2] if "whitening" in columns else 1
    return Hierarchy(columns, _log_terms, cost=apertures, weights=_trust(constraints, known))


def _trust(constraints: list[LensConstraints], known: bool) -> Tensor:
    """A network errs alike for all of its n lenses, by 1 / sqrt(N) of one lens's own error.

    Weighting their likelihoods by 1 / (1 + n / N) adds just that to the error of all they measure.
    """
    kinds = [x.gaussian and (x.values.get("quasar"), bool(x.distance)) for x in constraints]
    counts, timed = Counter(kinds), "known lenses" if known else "distances"
    weights = [
        1 / (1 + counts[kind] / SHARED_BY[timed if kind[1] else "slopes"]) if kind else 1.0
        for kind in kinds
    ]
    return torch.tensor(weights, dtype=torch.float64)


def _log_terms(hyper: Columns, columns: Columns) -> Tensor:
    """(row, lens, kernel): ln of the kernel's weight, times these factors.

    - Its slope, N(centre; mu_slope, v + sigma_slope^2), where v is its variance without the prior.
      The slope's offset within the kernel then has the mean `shift` and the variance `spread`.
    - For each of _REWEIGHTED, the population's Gaussian, cut at 0, over the lens's own prior.
    - Its delay, with m = lambda (1 - kappa_ext) D_dt (lag + lag_trend shift), over its error.
    - Its dispersions, with m = sqrt(lambda (1 - kappa_ext) D_s / D_ls) times the power law's.

    The last two share the unknowns u, which `Kalman` integrates out.
    """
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
        spread = torch.lerp(spread, freed * scatter / variance, lenses["has_slope"])
    for name in (name for name in _REWEIGHTED if f"mu_{name}" in hyper):
        mean, sigma = hyper[f"mu_{name}"], hyper[f"sigma_{name}"]
        density = normal_log_prob(lenses[name], mean, sigma) - log_ndtr(mean / sigma)
        total = total + lenses[f"has_{name}"] * (density - lenses[f"{name}_prior"])

    sheet, unsure = lenses["outside"], lenses["outside_variance"]  # its mean, and relative variance
    if "mu_lambda" in hyper:
        sheet = sheet * hyper["mu_lambda"]
        unsure = unsure + (hyper["sigma_lambda"] / hyper["mu_lambda"]) ** 2
    cosmology = Cosmology(hyper.get("h0", 1.0), hyper["omega_m"], hyper["w"])
    redshifts, seen = (lenses["z_lens"], lenses["z_source"]), list[_Measurement]()
    if "h0" in hyper and "delay" in columns:
        distance = sheet * cosmology.time_delay_distance(*redshifts)
        trend = distance * lenses["lag_trend"]
        delay = torch.addcmul(distance * lenses["lag"], trend, shift)
        noise = 1 + distance**2 * lenses["lag_variance"]
        seen.append(_Measurement(lenses["delay"] - delay, noise, [trend, delay]))
        if "dd_precision" in columns:  # no sheet changes the distance to the lens
            log_dd = cosmology.angular_distance(redshifts[0]).log()
            precision = lenses["dd_precision"]
            miss = log_dd - lenses["dd_intercept"] - lenses["dd_slope"] * distance.log()
            total = total - 0.5 * precision * miss**2 - (precision > 0) * log_dd
    if "mu_lambda" in hyper and "dispersion" in columns:
        scale = torch.sqrt(sheet * cosmology.source_distance_ratio(*redshifts))
        seen += _dispersions(hyper, lenses, scale, shift, _sheet_after(seen, spread, unsure))
    unknowns = Kalman([spread, unsure, torch.ones(())])
    for measurement in seen:
        unknowns.observe(*measurement, last=measurement is seen[-1])
    return unknowns.added_to(total)


class _Measurement(NamedTuple):
    miss: Tensor  # y - m
    noise: Tensor | float  # a variance
    slopes: list[Tensor]  # a row of G, without any zeros at its end


def _sheet_after(
    delays: list[_Measurement], spread: Tensor, unsure: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean and variance of the factor's relative offset, given any delay."""
    if not delays:
        return 0 * unsure, unsure
    miss, noise, (trend, delay) = delays[0]
    gain = unsure * delay / (noise + spread * trend**2 + unsure * delay**2)
    return gain * miss, unsure * (1 - gain * delay)


def _dispersions(
    hyper: Columns, lenses: Columns, scale: Tensor, shift: Tensor, sheet: tuple[Tensor, Tensor]
) -> list[_Measurement]:
    """As combinations whose errors are independent and 1. The apertures' axis comes first here."""
    factor, scatter = _anisotropy(hyper, lenses["anisotropy_curve"][:, 0])
    usual, trend, sigma_v = (
        lenses[name].movedim(2, 0)[:, None]
        for name in ("dispersion", "dispersion_trend", "white_sigma_v")
    )
    expected = factor * scale * usual * (1 + trend * shift)
    white, to_slope, to_orbits = (
        torch.einsum("lij,jrlk->irlk", lenses["whitening"][:, 0], values)
        for values in (expected, expected * trend, expected * scatter)
    )
    (offset, variance), power = sheet, white.square().sum(0) + 1e-12
    ratio = (sigma_v * white).sum(0) / power
    unsure = 4 * (1 + to_orbits.square().sum(0)) / power
    gain = variance / (variance + unsure * ratio.square().clamp(min=0.1))
    offset = (offset + gain * (ratio.square() - 1 - offset)).clamp(min=-0.95)
    # To second order about that offset, the mean root is this, and the rest is linear.
    root = (1 + offset).sqrt() * (1 - (variance * (1 - gain) / (1 + offset) ** 2).clamp(max=1) / 8)
    to_sheet = white * (root / (2 + 2 * offset))
    miss = sigma_v - white * root + to_sheet * offset
    parts = zip(miss, to_slope * root, to_sheet, to_orbits * root, strict=True)
    return [_Measurement(miss, 1.0, slopes) for miss, *slopes in parts]


def _anisotropy(hyper: Columns, curves: Tensor) -> tuple[Tensor, Tensor]:
    """The factor by which anisotropy changes each dispersion, as (aperture, row, lens, 1): its
    mean, and its relative scatter, which is negative where the factor falls."""
    kind = next(kind for kind, names in ORBITS.items() if names[0] in hyper)
    (mean, sigma), grid = (hyper[name] for name in ORBITS[kind]), ANISOTROPIES[kind]
    places = ((mean + sigma * _PULLS - grid[0]) / (grid[1] - grid[0])).clamp(0, len(grid) - 1.001)
    lens, cell, curves = torch.arange(len(curves))[:, None], places.long(), curves.transpose(0, 1)
    factors = curves[:, lens, cell].lerp(curves[:, lens, cell + 1], places - cell).clamp(min=1e-3)
    shares = _SHARES / math.sqrt(2 * math.pi)
    mean = (factors * shares).sum(-1, keepdim=True)
    return mean, (factors / mean * _PULLS * shares).sum(-1, keepdim=True)
