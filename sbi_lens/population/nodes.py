"""The part of each lens's likelihood that does not depend on the hyper-parameters.

A node is a halo slope and a `share`: the logit of the halo's part of the deflection. Deflection is
linear in both masses, so the images fix everything else in closed form (Eqs. 31 and 36).
"""

import math

import torch
from torch import Tensor

from sbi_lens.physics.circular import CircularLens
from sbi_lens.physics.mass import haloes
from sbi_lens.physics.mass.stars import de_vaucouleurs
from sbi_lens.population.lenses import image_radii
from sbi_lens.population.model import Lensing, Model
from sbi_lens.runtime.columns import Columns, in_batches

LN10 = math.log(10)


class Nodes:
    """Solves the lenses of one catalogue at any nodes."""

    def __init__(self, lenses: Columns, model: Model, lensing: Lensing) -> None:
        self.lenses, self.model, self.lensing = lenses, model, lensing
        images = image_radii(lenses)
        # The masses are solved at the first two radii, and the ratio is taken at the last two.
        rings = lenses["ring"].expand(2, -1)
        self._radii = torch.cat([rings, images]) if lensing == "einstein-radius" else images
        self._r_eff = 10 ** lenses["log_reff"]
        self._per_mass = 1 / (math.pi * lenses["sigma_crit"] * self._radii**2)
        stars = de_vaucouleurs(self._r_eff, torch.full_like(self._r_eff, model.scale_radius))
        enclosed, self.star_slopes = stars.at(self._radii)
        self._star_mean = enclosed * self._per_mass
        self.max_mstar = _mass_needed(self._star_mean, self._radii)

    def __call__(self, lens: Tensor, share: Tensor, slope: Tensor) -> Columns:
        """At each node: `log_mstar`, `log_mdm`, the `ratio`, a `state` and a `log_weight`.

        The weight is a density in share and slope. It is smooth wherever the state is constant,
        and zero where the state is even.
        """
        shape = torch.broadcast_shapes(lens.shape, share.shape, slope.shape)
        nodes = {"lens": lens, "share": share, "slope": slope}
        solved = in_batches(self._solve, {k: v.expand(shape).flatten() for k, v in nodes.items()})
        return {name: values.view(shape) for name, values in solved.items()}

    def halo_alone(self, slope: Tensor) -> Columns:
        """Each lens's `log_mdm` with no stars, and that halo's `mass_slope` at the outer image."""
        halo = haloes.gnfw(slope, torch.full_like(slope, self.model.scale_radius))
        enclosed, halo_slopes = halo.at(self._radii)
        mass = _mass_needed(enclosed * self._per_mass, self._radii) * haloes.aperture_mass(halo)
        return {"log_mdm": mass.log10(), "mass_slope": halo_slopes[0]}

    def _solve(self, nodes: Columns) -> Columns:
        lens, share = nodes["lens"], nodes["share"]
        radii, star_mean = self._radii[:, lens], self._star_mean[:, lens]
        halo = haloes.gnfw(nodes["slope"], torch.full_like(share, self.model.scale_radius))
        enclosed, halo_slopes = halo.at(radii)
        halo_mean = enclosed * self._per_mass[:, lens]
        halo_mass = share.sigmoid() * _mass_needed(halo_mean, radii)
        mstar = (-share).sigmoid() * self.max_mstar[lens]
        halo_mean, star_mean = halo_mean * halo_mass, star_mean * mstar
        radial = 1 + star_mean * (1 - self.star_slopes[:, lens]) + halo_mean * (1 - halo_slopes)

        # Each Jacobian holds 1 / (M* ln 10), and d log M_DM,5 / d share cancels its factor 1 - f.
        outer, inner = radii[:2]
        weight = 1 / (LN10**2 * (outer + inner))
        allowed = radial[1] > 0  # otherwise the inner image would be the third
        state = allowed.long()
        if self.lensing in ("einstein-radius", "half-separation"):
            weight = weight * 2 * (outer * radial[0] + inner * radial[1]) / (outer + inner)
        else:
            beta = outer * (1 - star_mean[0] - halo_mean[0])
            weight = weight * radial[0] * radial[1] * 2 * beta
        if self.lensing == "positions":
            assert self.model.min_magnification is not None
            mass = halo * halo_mass + de_vaucouleurs(self._r_eff[lens], halo.scale_radius) * mstar
            solved = CircularLens(mass, self.lenses["sigma_crit"][lens])
            selection = solved.selection(self.model.min_magnification)
            weight = weight / selection.beta_max**2
            allowed = allowed & (inner > selection.inner_limit)
            state = allowed + 2 * selection.at_caustic
        return {
            "log_mstar": mstar.log10(),
            "log_mdm": torch.log10(halo_mass * haloes.aperture_mass(halo)),
            "ratio": radial[-1] / radial[-2],
            "state": state,
            "log_weight": weight.where(allowed & (weight > 0), 0.0).log(),
        }


def _mass_needed(mean_convergence: Tensor, radii: Tensor) -> Tensor:
    """The mass of one component alone that sends the first two radii to one source."""
    return radii[:2].sum(0) / (mean_convergence[:2] * radii[:2]).sum(0)
