"""A Gaussian guess at one lens's masses and slope, from which the network learns the difference.

Lensing can fix a mass thirty times more closely than the population does. A network that had to
find so narrow a posterior unaided would miss it by more than its width.

Given its light, a lens has three unknowns u with unit normal priors: the pulls of its stellar mass,
halo mass and slope from the population (`_Lens`). They predict two measurements h(u),

    h_1 = ln[(alpha_1 + alpha_2) / (theta_1 + theta_2)] = 0,    h_2 = the ratio of magnifications,

where alpha is the deflection at each image's distance theta from the centre. With the slopes
H = dh / du at the last guess u_k, and the noise N, the next guess and its covariance are

    u_k+1 = K (y - h(u_k) + H u_k),    P = I - K H,    K = H^T (H H^T + N)^-1.

That is Gauss-Newton, as the iterated Kalman filter (Bell & Cathey 1993). Any quantity q then has
the centre q(u) and the variance q' P q'^T. Arrays are (unknown, lens), and P is (3, 3, lens).
"""

import math

import torch
from torch import Tensor

from sbi_lens.physics.mass.stars import de_vaucouleurs
from sbi_lens.population.mocks import exp10, gnfw_halo
from sbi_lens.population.model import Model, Slopes
from sbi_lens.runtime.columns import Columns

QUANTITIES = ("log_mstar_true", "log_mdm5", "gamma_dm")
CONTEXT = [
    *(f"anchor_{part}_{k}" for part in ("pull", "log_width", "edge_link") for k in range(3)),
    *(f"anchor_{name}" for name in ("slope", "share", "radial", "faintness", "edge")),
]
_STEPS, _LONGEST_STEP, _NUDGE = 5, 2.0, 0.05
_LEAST_WIDTH, _NO_RATIO = 0.002, 100.0


@torch.no_grad()
def anchor(
    model: Model, seen: Columns, lenses: Columns, has_images: Tensor, has_ratio: Tensor
) -> Columns:
    """For each of QUANTITIES its `_centre` and `_width`; and the columns of CONTEXT."""
    lens = _Lens(model, seen, lenses, has_images)
    misplacement = model.theta_err * lenses["kpc_per_arcsec"] / lens.radii.mean(0)
    noise = (misplacement**2 / 2 + (0.4 * seen["size_scatter"]) ** 2 + 0.002**2).sqrt()
    measured = (
        (torch.zeros_like(noise), noise),
        (lenses["ratio"].where(has_ratio, 1.0), lenses["ratio_err"].where(has_ratio, _NO_RATIO)),
    )
    eye = torch.eye(3, device=noise.device)
    nudges, pulls = _NUDGE * torch.cat([0 * eye[:1], eye]).T[..., None], 0 * eye[0, :, None] * noise
    for _ in range(_STEPS):
        found = lens(pulls[:, None] + nudges)
        value, slopes = found[:, 0], (found[:, 1:] - found[:, :1]) / _NUDGE
        mean, covariance = torch.zeros_like(pulls), eye[..., None]
        for row, (wanted, error) in enumerate(measured):
            link = (covariance * slopes[row]).sum(1)
            variance = (link * slopes[row]).sum(0) + error**2
            miss = wanted - value[row] - (slopes[row] * (mean - pulls)).sum(0)
            mean = mean + link * miss / variance
            covariance = covariance - link[:, None] * link / variance
        step = (mean - pulls).nan_to_num(0.0).clamp(-_LONGEST_STEP, _LONGEST_STEP)
        pulls = pulls + step

    value = value + (slopes * step).sum(1)
    links = (covariance * slopes[2:6, None]).sum(2)
    variances = (links * slopes[2:6]).sum(1).clamp(min=0)
    # The masses add, so their logarithms lie along a curve, which the Gaussian does not see.
    curved = 0.5 * (variances[:2].sum(0).clamp(max=0.2) + seen["sigma_mstar"] * seen["sigma_dm"])
    widths = (variances + curved**2 + _LEAST_WIDTH**2).sqrt()
    with_edge = (links[:3] * slopes[5]).sum(1) / (widths[:3] * widths[3])
    context = [
        *pulls,
        *widths[:3].log(),
        *with_edge,
        value[4],
        value[6],
        value[7].asinh(),
        value[5].asinh(),
        ((value[5] - 1) / widths[3]).asinh().clamp(-4, 4),
    ]
    return (
        dict(zip(CONTEXT, context, strict=True))
        | {f"{name}_centre": value[2 + k] for k, name in enumerate(QUANTITIES)}
        | {f"{name}_width": widths[k] for k, name in enumerate(QUANTITIES)}
    )


class _Lens:
    """A galaxy at the observed images, as a function of its three pulls from the population."""

    def __init__(self, model: Model, seen: Columns, lenses: Columns, has_images: Tensor) -> None:
        self._model, self._seen = model, seen
        asymmetry = lenses["asymmetry"].where(has_images, 0.0)
        middle = lenses["half_separation"].where(has_images, lenses["ring"])
        self.radii = middle * torch.stack([1 + asymmetry, 1 - asymmetry])
        log_area = torch.log(math.pi * lenses["sigma_crit"] * self.radii**2)
        halo_at = []  # three slopes, between which a parabola is close enough
        for slope in (model.slope_range[0], sum(model.slope_range) / 2, model.slope_range[1]):
            unit = {"gamma_dm": torch.full_like(middle, slope), "log_mdm5": 0 * middle}
            halo = gnfw_halo(model, unit | {"log_rs_ratio": seen["log_rs_ratio"]})
            enclosed, mass_slope = halo.at(self.radii)
            halo_at.append(torch.stack([enclosed.log() - log_area, mass_slope]))
        low, centre, high = (values[:, :, None] for values in halo_at)
        self._halo = centre, (high - low) / 2, (high + low) / 2 - centre
        enclosed, mass_slope = de_vaucouleurs(exp10(seen["log_reff"]), halo.scale_radius).at(
            self.radii
        )
        self._stars = (enclosed.log() - log_area)[:, None], mass_slope[:, None]

    def __call__(self, pulls: Tensor) -> Tensor:
        """Rows: ln of the deflections over the separation, the ratio, QUANTITIES, and 1 / |mu|,
        the halo's share and 1 / mu_r at the inner image."""
        seen, (low, high) = self._seen, self._model.slope_range
        excess = seen["sigma_mstar"] * pulls[0]
        log_mstar = seen["mu_mstar"] + excess
        log_mdm = seen["mu_dm"] + seen["trend_dm"] * excess + seen["sigma_dm"] * pulls[1]
        mean = (seen["mu_gamma"] + seen["trend_gamma"] * excess).double()
        slopes = Slopes(mean, seen["sigma_gamma"].double(), (low, high))
        slope = slopes.at(pulls[2].double()).float()
        place = (2 * slope - low - high) / (high - low)
        log_halo, halo_slope = self._halo[0] + place * (self._halo[1] + place * self._halo[2])
        halo = torch.exp(log_halo + math.log(10) * log_mdm)
        stars = torch.exp(self._stars[0] + math.log(10) * log_mstar)
        convergence = halo + stars
        radial = 1 + convergence - halo * halo_slope - stars * self._stars[1]
        radii = self.radii[:, None]
        return torch.stack(
            [
                torch.log((convergence * radii).sum(0) / radii.sum(0)),
                (radial[1] / radial[0].clamp(min=0.05)).clamp(-3, 3),
                log_mstar,
                log_mdm,
                slope,
                (convergence[1] - 1) * radial[1],
                halo[1] / convergence[1],
                radial[1],
            ]
        )
