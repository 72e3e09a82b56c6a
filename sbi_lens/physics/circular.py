"""The lens equation of a circular lens (Sonnenfeld & Cautun 2021, sections 2.1 and 3.4).

Positions are distances from the centre in the lens plane, in kpc, and so always positive.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_lens.physics.mass.profile import LOG_RADII, Profile
from sbi_lens.physics.roots import find_root


@dataclass(frozen=True)
class Selection:
    """Where a source stops giving a detectable second image."""

    beta_max: Tensor
    inner_limit: Tensor  # the second image of a source at beta_max
    at_caustic: Tensor  # whether that image stays bright all the way to the radial caustic


def radial_eigenvalue(mean_convergence: Tensor, slope: Tensor) -> Tensor:
    """1 / mu_r (Eq. 7), from the mean convergence inside a radius and d ln M / d ln R there."""
    return 1 + mean_convergence * (1 - slope)


class CircularLens:
    """A batch of n lenses. Those with no Einstein radius within their profile give NaN."""

    def __init__(self, mass: Profile, sigma_crit: Tensor) -> None:
        # Inside this class, radii are ln(R / scale radius).
        self._unit = mass.scale_radius
        self._mass = mass * (1 / (math.pi * sigma_crit * self._unit**2))
        self._nodes = LOG_RADII.values().to(mass.samples)
        self._mean, self._twice_kappa = (self._mass.samples * torch.exp(-2 * self._nodes)).unbind(1)

    def einstein_radius(self) -> Tensor:
        inner = self._outermost(self._mean - 1)
        root = find_root(lambda x: self._at(x)[0].log(), inner, inner + LOG_RADII.step, steps=2)
        is_lens = (self._mean[:, 0] > 1) & (self._mean[:, -1] < 1)
        return self._to_kpc(root).where(is_lens, torch.nan)

    def half_separation(self, asymmetry: Tensor) -> Tensor:
        """Half the distance between two images of the given asymmetry (Eqs. 10 and 35)."""
        sides = torch.stack([1 + asymmetry, 1 - asymmetry])

        def excess(x: Tensor) -> Tensor:
            return (self._at(x + sides.log())[0] * sides).mean(0).log()

        ring = self._from_kpc(self.einstein_radius())
        return self._to_kpc(find_root(excess, ring - 1.5, ring + 1.5, steps=5))

    def at(self, radius: Tensor) -> tuple[Tensor, Tensor]:
        """The mean convergence inside a radius, and 1 / mu_r there."""
        return self._at(self._from_kpc(radius))

    def radial_magnification(self, radius: Tensor) -> Tensor:
        return 1 / self.at(radius)[1]

    def selection(self, min_magnification: float) -> Selection:
        """The smallest source offset at which the second image fades to the limit.

        Where it never does, the radial caustic. So beta_max jumps as the lens changes.
        """
        limit, step = 1 / min_magnification, LOG_RADII.step
        radial = 1 + self._mean - self._twice_kappa
        critical = self._outermost(-radial)
        outside = (self._nodes - critical[:, None] - step / 2).sign().clamp(min=0)
        faintness = ((self._mean - 1) * radial).clamp(min=0) * outside
        highest = faintness.amax(1, keepdim=True)
        peak = self._outermost(faintness - 0.999 * highest).maximum(critical + step)
        peak, peak_faintness = self._faintest_near(peak)
        at_caustic = peak_faintness < limit

        def remaining(x: Tensor) -> Tensor:
            mean, radial = self._at(x)
            faintness = (mean - 1) * radial
            return radial.where(at_caustic, _linear_near_peak(faintness, limit, peak_faintness))

        too_faint = self._outermost(faintness - limit).maximum(peak)
        inner = critical.where(at_caustic, too_faint)
        edge = find_root(remaining, inner, inner + step, steps=3)
        return Selection(self._offset(edge), self._to_kpc(edge), at_caustic)

    def images(self, beta: Tensor, ring: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
        """The outer and inner image of a source at beta < beta_max, given the Einstein radius."""
        start = self._from_kpc(ring)
        offsets = (self._mean - 1) * self._nodes.exp() + (beta / self._unit)[:, None]
        node = self._outermost(offsets)
        outer = find_root(
            lambda x: self._offset(x) + beta, node.maximum(start), node + LOG_RADII.step, steps=3
        )

        def remaining(x: Tensor) -> Tensor:
            offset = self._offset(x)
            near_caustic = _linear_near_peak(offset, beta, selection.beta_max)
            return near_caustic.where(selection.at_caustic, offset - beta)

        inner = find_root(remaining, self._from_kpc(selection.inner_limit), start, steps=6)
        return self._to_kpc(outer), self._to_kpc(inner)

    def _at(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean convergence inside x, and 1 / mu_r."""
        log_mass, slope = self._mass.interpolate(x)
        mean = torch.exp(torch.add(log_mass, x, alpha=-2))
        return mean, radial_eigenvalue(mean, slope)

    def _offset(self, x: Tensor) -> Tensor:
        """alpha - theta in kpc: the source that has its second image at x."""
        return (self._at(x)[0] - 1) * self._to_kpc(x)

    def _faintest_near(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Where 1 / |mu| peaks near x, and its value there, from two parabolas."""
        for width in (LOG_RADII.step / 2, LOG_RADII.step / 8):
            mean, radial = self._at(torch.stack([x - width, x, x + width]))
            left, middle, right = (mean - 1) * radial
            rise, fall = (right - left) / 2, (2 * middle - left - right).clamp(min=1e-9)
            shift = (rise / fall).clamp(-2, 2)
            x = x + width * shift
        return x, middle + shift * (rise - fall * shift / 2)

    def _outermost(self, values: Tensor) -> Tensor:
        """The last node at which values are positive, or the first node if they never are."""
        return (values.sign() * (self._nodes - LOG_RADII.low)).amax(1).clamp(min=0) + LOG_RADII.low

    def _to_kpc(self, x: Tensor) -> Tensor:
        return x.exp() * self._unit

    def _from_kpc(self, radius: Tensor) -> Tensor:
        return torch.log(radius / self._unit)


def _linear_near_peak(value: Tensor, target: Tensor | float, peak: Tensor) -> Tensor:
    """value - target, scaled to stay linear in radius where value levels off at its peak."""
    depths = (peak - value).clamp(min=1e-9).sqrt() + (peak - target).clamp(min=1e-9).sqrt()
    return (value - target) / depths
