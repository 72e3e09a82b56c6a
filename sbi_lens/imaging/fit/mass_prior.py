"""The Gaussian prior under which the mass is fitted, beside flexible light."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.model.mass import Mass, Perturber
from sbi_lens.imaging.model.parameters import Parameter, Space, pair
from sbi_lens.imaging.model.scene_prior import Modulus, ScenePrior
from sbi_lens.inference.priors import LogUniform, Rayleigh, TruncatedNormal
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random

# Arcs often say little of these, and an Einstein radius then follows them far astray.
USUAL = {
    "gamma": TruncatedNormal(truncated_normal=(2.05, 0.2, 1.3, 2.8)),
    "shear": Modulus(modulus=Rayleigh(rayleigh=(0.055, 0.35))),
}
MICROLENSING = 1.0  # the scatter in ln of an image's flux
_ROUNDER, _MISSHAPEN, _OFF_CENTRE = 0.8, 0.11, 0.025  # how the mass follows the light
_STATED = ("theta_e", "gamma", "e1", "e2", "gamma1", "gamma2", "center_x", "center_y")
_WHILE_SEARCHING = 0.05  # each component of the shear


def for_arcs(prior: ScenePrior) -> ScenePrior:
    return _unless_given(prior, USUAL)


def for_quasars(prior: ScenePrior) -> ScenePrior:
    """Lenses are often found as quads because their shear is large, so that prior stays wide."""
    usual = {"gamma": USUAL["gamma"], "flux_scatter": MICROLENSING}
    return _unless_given(with_small_lenses(prior), usual)


def with_small_lenses(prior: ScenePrior) -> ScenePrior:
    """Point images can be told apart in a lens that is too small for arcs."""
    return _unless_given(prior, {"theta_e": LogUniform(log_uniform=(0.1, 4.0))})


def _unless_given(prior: ScenePrior, defaults: Mapping[str, object]) -> ScenePrior:
    unset = {name: defaults[name] for name in defaults if name not in prior.model_fields_set}
    return prior.model_copy(update=unset)


def perturbers_of(bands: Sequence[Cutout]) -> tuple[Perturber, ...]:
    """Those that the catalogue gave for any band, in the frame that all share."""
    given = [(band.registration, *each) for band in bands for each in band.perturbers]
    return tuple(
        Perturber(number, registration.turned(place) + registration.shift, radius, error)
        for number, (registration, place, radius, error) in enumerate(given, 1)
    )


@dataclass(frozen=True)
class MassPrior:
    """Gaussians with the moments of the config's prior, and the light as a measurement of the
    mass's centre and shape."""

    stated: ScenePrior
    centre: complex
    shape: complex
    clarity: float  # the light's signal to noise
    device: torch.device
    perturbers: tuple[Perturber, ...] = ()
    held_at: complex = 0j  # if given, the ellipticity is held this far from the light's
    slope_trust: float = 1.0  # narrows the slope's prior, where the pixels overstate what they show

    @cached_property
    def stand_ins(self) -> dict[str, tuple[float, float]]:
        """The mean and the width of each. The Einstein radius is left to the data unless fixed."""
        draws = self.stated.sample(Random(0, "moments"), 4000)
        found = {k: (float(draws[k].mean()), float(draws[k].std())) for k in _STATED}
        found |= {k: (0.0, found[k][1]) for k in ("e1", "e2", "gamma1", "gamma2")}
        found = {k: (mean, sigma * (sigma > 1e-6)) for k, (mean, sigma) in found.items()}
        return found | {"theta_e": (found["theta_e"][0], 3.0 * bool(found["theta_e"][1]))}

    def correction(self, draws: Columns) -> Tensor:
        """The log of the config's prior over its stand-in."""
        others = self.stated.sample(Random(0, "moments", device=self.device), 1)
        scenes = {k: draws[k] if k in _STATED else v.double() for k, v in others.items()}
        scenes = dict(zip(scenes, torch.broadcast_tensors(*scenes.values()), strict=True))
        pulls = [(draws[k] - mean) / sigma for k, (mean, sigma) in self.stand_ins.items() if sigma]
        values = self.stated.log_prob(scenes) + torch.stack(pulls).square().sum(0) / 2
        return values.nan_to_num(-torch.inf, neginf=-torch.inf)

    @property
    def mass(self) -> Mass:
        """Before any multipole or satellite."""
        return Mass().plus(*self.perturbers)

    @property
    def likeliest_slope(self) -> float:
        return self.stand_ins["gamma"][0]

    def space(self, mass: Mass, *more: Parameter, slope: float | None = None) -> Space:
        """With a `slope`, that is held and so is the centre, as befits a first rough fit."""
        blur, shape = 1 / max(self.clarity, 1.0), _ROUNDER * self.shape + self.held_at
        measured = (
            *pair("center_x", "center_y", self.centre, (_OFF_CENTRE + 0.3 * blur) * (not slope), 0),
            *pair("e1", "e2", shape, 0.0 if self.held_at else _MISSHAPEN + blur, 0),
        )
        light, parameters = {parameter.name: parameter for parameter in measured}, []
        for parameter in mass.parameters:
            mean, sigma = self.stand_ins.get(parameter.name, (parameter.mean, parameter.sigma))
            if sigma and (seen := light.get(parameter.name)):
                share = sigma**2 / (sigma**2 + seen.sigma**2)
                mean, sigma = mean + share * (seen.mean - mean), seen.sigma * share**0.5
            if parameter.name == "gamma":
                mean, sigma = (slope, 0.0) if slope else (mean, sigma * self.slope_trust)
            elif slope and parameter.name in ("gamma1", "gamma2"):
                sigma = min(sigma, _WHILE_SEARCHING)
            parameters.append(replace(parameter, mean=mean, sigma=sigma))
        return Space([*parameters, *more], self.device)
