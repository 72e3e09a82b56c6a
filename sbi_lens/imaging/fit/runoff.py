"""Chooses among candidates: by their scores, or where those are close, by fitting each in full."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sbi_lens.imaging.fit.band_model import BandModel
from sbi_lens.imaging.fit.candidates import Candidate, candidates
from sbi_lens.imaging.fit.field import Field
from sbi_lens.imaging.fit.mass_prior import MassPrior
from sbi_lens.imaging.fit.sharpening import Joint, coarse_model, extent, first_model

_CLOSE, _CLOSE_GAIN, _MOST_FINALISTS = (0.82, 0.55), 30.0, 3
_SAME_RADIUS = 0.06
_HOPELESS = 35.0  # a score that noise alone often reaches
_NEIGHBOUR_PRICE, _SHARED_ERROR = 60.0, 0.05


@dataclass(frozen=True)
class Finalist:
    start: Candidate
    support: float  # its score, summed over the bands that find the same Einstein radius
    coarse: Joint
    fit: Joint
    behind: float  # the winner, in chi2

    @property
    def theta_e(self) -> float:
        return self.fit.scene["theta_e"].item()

    def whole_radius(self, last: Joint) -> float:
        """The last model's Einstein radius, with any satellites' share as the others have it."""
        return self.theta_e if last.mass.satellites else last.scene["theta_e"].item()


def shortlist(
    fields: Sequence[Field], prior: MassPrior, radii: tuple[float, float], guess: float | None
) -> list[tuple[float, Candidate]]:
    """The best candidate of any band and those close behind it, each after its support."""
    found = [candidates(field, prior, radii, guess) for field in fields]
    ranked = [(_support(each, found), each) for band in found for each in band]
    ranked.sort(key=lambda pair: -pair[0] - 1e-3 * pair[1].score)
    best, chosen = ranked[0][0], ranked[:1]
    for support, each in ranked[1:]:
        # Where blobs are left over, a smooth source may have paired the wrong images.
        doubt = chosen[0][1].variant and abs(each.theta_e / chosen[0][1].theta_e - 1) < 0.2
        close = support > min(_CLOSE[bool(doubt)] * best, best - _CLOSE_GAIN) and best > _HOPELESS
        if close and not any(_alike(each, other) for _, other in chosen):
            chosen.append((support, each))
    if variant := chosen[0][1].variant:
        chosen.insert(1, (best, variant))
    return chosen[:_MOST_FINALISTS]


def finalists(
    fields: Sequence[Field],
    chosen: list[tuple[float, Candidate]],
    prior: MassPrior,
    psf_error: float,
) -> list[Finalist]:
    """The winner first."""
    coarse = [coarse_model(fields, each, prior, psf_error) for _, each in chosen]
    reaches = [max(map(extent, bands)) for bands in zip(*(c.bands for c in coarse), strict=True)]
    fits = [first_model(fields, each, reaches) for each in coarse]
    # Fine detail is easily overfitted, so the coarse verdict keeps half a vote.
    costs = [_cost(fit, fits) - support / 2 for fit, (support, _) in zip(fits, chosen, strict=True)]
    ended = [
        Finalist(each, support, rough.shelved(), fit.shelved(), cost - min(costs))
        for (support, each), rough, fit, cost in zip(chosen, coarse, fits, costs, strict=True)
    ]
    return sorted(ended, key=lambda finalist: finalist.behind)


def _alike(first: Candidate, second: Candidate) -> bool:
    return abs(first.theta_e / second.theta_e - 1) < _SAME_RADIUS


def _support(candidate: Candidate, bands: list[list[Candidate]]) -> float:
    own = next(band for band in bands if any(each is candidate for each in band))
    return candidate.score + sum(
        max((each.score for each in band if _alike(each, candidate)), default=0.0)
        for band in bands
        if band is not own
    )


def _cost(fit: Joint, every: list[Joint]) -> float:
    """Minus twice the log evidence. Each fit has a noise of its own, so here all share one."""
    total = fit.space.prior(fit.space.points(fit.scene)).cost.item()
    for band, *rivals in zip(fit.bands, *(other.bands for other in every), strict=True):
        arcs = torch.stack([rival.arcs for rival in rivals]).amax(0)
        sigma = torch.stack([rival.foreground.sigma for rival in rivals]).amax(0)
        total += float((band.residuals / torch.hypot(sigma, _SHARED_ERROR * arcs)).square().sum())
        total += _price(band)
    return total


def _price(band: BandModel) -> float:
    """Of the freedom that it used to fit the pixels."""
    likelihood, solution = band.likelihood, band.solution
    patterns = likelihood.noise.amplitudes(likelihood.cutout.image - band.arcs)[0]
    spent = solution.amplitudes.square().sum() + solution.log_det + patterns.square().sum()
    return spent.item() + _NEIGHBOUR_PRICE * len(band.foreground.neighbours)
