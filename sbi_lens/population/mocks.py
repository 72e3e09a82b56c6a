"""Mock lenses: with the contracted haloes of section 3, or the gNFW haloes of section 4."""

import math
from functools import partial
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from sbi_lens.inference.priors import Prior, Variable, bounds, draw
from sbi_lens.physics.circular import CircularLens
from sbi_lens.physics.mass import haloes
from sbi_lens.physics.mass.profile import Profile
from sbi_lens.physics.mass.stars import de_vaucouleurs
from sbi_lens.population.lenses import image_radii, image_shape
from sbi_lens.population.model import HyperPrior, MagnificationLimit, Model, Slopes
from sbi_lens.runtime.columns import Columns, in_batches, n_rows
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.settings import Settings, off_by_default

MIN_Z_LENS, MIN_Z_GAP, MIN_ERROR = 0.02, 0.05, 0.005


class Observing(Settings):
    """Each is a number, or a distribution that every lens draws from."""

    z_lens: Variable = 0.4
    z_source: Variable = 1.5  # drawn from the part that lies behind the lens
    log_mstar_err: Variable = 0.15
    radial_mag_ratio_err: Variable = 0.05

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        least = {
            "z_lens": MIN_Z_LENS,
            "log_mstar_err": MIN_ERROR,
            "radial_mag_ratio_err": MIN_ERROR,
        }
        for name, limit in least.items():
            if bounds(getattr(self, name))[1] < limit:
                raise ValueError(f"{name} must reach at least {limit}")
        if bounds(self.z_source)[1] < bounds(self.z_lens)[1] + MIN_Z_GAP:
            raise ValueError(f"z_source must reach at least {MIN_Z_GAP} beyond every z_lens")
        return self


class Contraction(Settings):
    """The NFW haloes that the stars contract (Eqs. 16 and 18)."""

    mu_m200: float = 13.0
    beta_m200: float = 1.5
    sigma_m200: float = Field(0.2, ge=0)
    concentration: float = Field(5.0, ge=1, le=30)


class PopulationSimulator(Settings):
    """Hyper-parameters that are numbers give one population. Others are drawn for each lens."""

    purpose: Literal["survey", "training"]
    model: Model
    hyper: HyperPrior
    observing: Observing
    min_magnification: MagnificationLimit
    contraction: Contraction | None = None  # None for gNFW haloes
    least_batch: int = off_by_default(0, ge=0)

    @property
    def batch_size(self) -> int:
        return max(2**15, self.least_batch)

    def __call__(self, random: Random) -> Columns:
        n, model, observing = self.batch_size, self.model, self.observing
        prior = Prior(dict(self.hyper))
        hyper = prior.sample(random, n)
        z_lens = draw(observing.z_lens, random, n, above=MIN_Z_LENS)
        z_source = draw(observing.z_source, random, n, above=z_lens + MIN_Z_GAP)
        mass_err = draw(observing.log_mstar_err, random, n, above=MIN_ERROR)
        ratio_err = draw(observing.radial_mag_ratio_err, random, n, above=MIN_ERROR)
        kpc, sigma_crit = model.cosmology.lensing_scales(z_lens, z_source)

        log_msps, log_reff = draw_light(model, hyper, random)
        galaxies = {
            "log_mstar": scattered(log_msps + hyper["log_alpha_sps"], hyper["sigma_alpha"], random),
            "log_rs_ratio": hyper["log_rs_ratio"],
            "log_reff": log_reff,
            "sigma_crit": sigma_crit,
            "source": draw_sources(random, n),
        }
        if relation := self.contraction:
            log_m200 = relation.mu_m200 + relation.beta_m200 * (log_msps - model.pivot)
            halo = {"log_m200": log_m200 + relation.sigma_m200 * random.normal(n)}
            galaxies["z_lens"] = z_lens
        else:
            halo = draw_gnfw(model, hyper, log_msps, log_reff, random)
        lensed = in_batches(self._lens, galaxies | halo)
        truth = halo | {
            "log_mstar": galaxies["log_mstar"],
            "log_mstar_sps": log_msps,
            "log_mdm5": lensed["log_mdm5"],
            "radial_mag_ratio": lensed["ratio"],
            **{name: lensed[name] / kpc for name in ("theta_e", "beta", "beta_max")},
        }
        outer, inner = _misplaced(
            lensed["outer"] / kpc, lensed["inner"] / kpc, model.theta_err, random
        )
        ratio = lensed["ratio"] + ratio_err * random.normal(n)
        log_mstar = log_msps + mass_err * random.normal(n)
        return {
            "z_lens": z_lens,
            "z_source": z_source,
            "theta_1": outer,
            "theta_2": -inner,
            "radial_mag_ratio": ratio,
            "radial_mag_ratio_err": ratio_err,
            "log_mstar": log_mstar,
            "log_mstar_err": mass_err,
            "r_eff": exp10(scattered(log_reff, model.log_r_eff_err, random)) / kpc,
            **{f"true_{name}": values for name, values in truth.items()},
            **{name: hyper[name] for name in prior.free},
        }

    def _lens(self, galaxies: Columns) -> Columns:
        if self.contraction:
            halo = contracted_halo(self.model, self.contraction, galaxies)
        else:
            halo = gnfw_halo(self.model, galaxies)
        lensed = lens_sources(halo, galaxies, self.min_magnification)
        return lensed | {"log_mdm5": haloes.aperture_mass(halo).log10()}


def exp10(x: Tensor) -> Tensor:
    return torch.exp(x * 2.302585092994046)


def scattered(values: Tensor, sigma: Tensor | float, random: Random) -> Tensor:
    """A scatter of zero takes no random numbers, and so changes no other draw."""
    return values + sigma * random.normal(len(values)) if torch.as_tensor(sigma).any() else values


def _misplaced(
    outer: Tensor, inner: Tensor, error: Tensor | float, random: Random
) -> tuple[Tensor, Tensor]:
    """The two images as measured: whichever then lies farther out is taken for the outer."""
    outer, inner = (scattered(radius, error, random).abs() for radius in (outer, inner))
    return outer.maximum(inner), outer.minimum(inner)


def measured_ring(ring: Tensor, error: Tensor | float, random: Random) -> Tensor:
    """An Einstein radius is as well known as the mean of two images' positions."""
    return scattered(ring, error / math.sqrt(2), random).abs()


def draw_light(model: Model, hyper: Columns, random: Random) -> tuple[Tensor, Tensor]:
    """log M*(sps) and log R_e (Eqs. 14 and 15)."""
    mass_pull, size_pull = random.normal(2, n_rows(hyper))
    log_msps = hyper["mu_mstar"] + hyper["sigma_mstar"] * mass_pull
    return log_msps, model.mean_log_size(hyper, log_msps) + hyper["sigma_reff"] * size_pull


def draw_gnfw(
    model: Model, hyper: Columns, log_msps: Tensor, log_reff: Tensor, random: Random
) -> Columns:
    """`log_mdm5` and `gamma_dm` (Eqs. 24 and 25)."""
    mean_mdm, mean_slope = model.halo_means(hyper, log_msps, log_reff)
    slopes = Slopes(mean_slope.double(), hyper["sigma_gamma"].double(), model.slope_range)
    return {
        "log_mdm5": mean_mdm + hyper["sigma_dm"] * random.normal(len(log_msps)),
        "gamma_dm": slopes.quantile(random.uniform(len(log_msps))).float(),
    }


def draw_sources(random: Random, n: int) -> Tensor:
    """beta / beta_max, uniform in a disc (Eq. 26)."""
    return (1 - random.uniform(n)).sqrt().float()


def gnfw_halo(model: Model, galaxies: Columns) -> Profile:
    ratio = galaxies.get("log_rs_ratio", torch.zeros_like(galaxies["gamma_dm"]))
    halo = haloes.gnfw(galaxies["gamma_dm"], model.scale_radius * exp10(ratio))
    return halo * (exp10(galaxies["log_mdm5"]) / haloes.aperture_mass(halo))


def contracted_halo(model: Model, contraction: Contraction, galaxies: Columns) -> Profile:
    m200, mstar, r_eff = (exp10(galaxies[name]) for name in ("log_m200", "log_mstar", "log_reff"))
    radius = model.cosmology.r200(m200, galaxies["z_lens"])
    return haloes.contracted(m200, radius, contraction.concentration, mstar, r_eff)


def with_stars(halo: Profile, galaxies: Columns) -> Profile:
    stars = de_vaucouleurs(exp10(galaxies["log_reff"]), halo.scale_radius)
    return halo + stars * exp10(galaxies["log_mstar"])


def lens_sources(halo: Profile, galaxies: Columns, min_magnification: float) -> Columns:
    """Images and source offsets in kpc. All are NaN for a galaxy too diffuse to be a lens."""
    lens = CircularLens(with_stars(halo, galaxies), galaxies["sigma_crit"])
    ring, selection = lens.einstein_radius(), lens.selection(min_magnification)
    beta_max = selection.beta_max.where(ring.isfinite(), torch.nan)
    beta = galaxies["source"] * beta_max
    outer, inner = lens.images(beta, ring, selection)
    magnifications = lens.radial_magnification(torch.stack([outer, inner]))
    return {
        "theta_e": ring,
        "beta": beta,
        "beta_max": beta_max,
        "outer": outer,
        "inner": inner,
        "ratio": magnifications[0] / magnifications[1],
    }


def replicate(
    model: Model, hyper: Columns, lenses: Columns, random: Random, min_magnification: float | None
) -> Columns:
    """The lenses, each observed again with a new true mass, halo and source from its row of hyper.

    Each keeps its measured mass, size, redshifts and errors. With no selection it keeps its
    asymmetry too, and its ratio is not simulated.
    """
    n, seen = n_rows(lenses), model.given_noisy_light(hyper, lenses)
    log_msps = scattered(seen["mu_mstar"] - hyper["log_alpha_sps"], seen["sigma_msps"], random)
    log_reff = torch.lerp(
        model.mean_log_size(hyper, log_msps), lenses["log_reff"], seen["size_trust"]
    )
    log_reff = scattered(log_reff, seen["size_scatter"], random)
    galaxies = (
        lenses
        | draw_gnfw(model, hyper, log_msps, log_reff, random)
        | {
            "log_mstar": scattered(log_msps + hyper["log_alpha_sps"], hyper["sigma_alpha"], random),
            "log_reff": log_reff,
            "log_rs_ratio": hyper["log_rs_ratio"],
            "source": draw_sources(random, n),
        }
    )
    new = in_batches(partial(_observe, model, min_magnification), galaxies)
    new["ratio"] = new["ratio"] + lenses["ratio_err"] * random.normal(n)
    if model.theta_err:
        error = model.theta_err * lenses["kpc_per_arcsec"]
        outer, inner = image_radii(lenses | new)
        images = _misplaced(outer, inner, error, random)
        new |= image_shape(*images) | {"ring": measured_ring(new["ring"], error, random)}
    return lenses | {
        name: values.where(lenses[name].isfinite(), torch.nan) for name, values in new.items()
    }


def _observe(model: Model, min_magnification: float | None, galaxies: Columns) -> Columns:
    halo = gnfw_halo(model, galaxies)
    if min_magnification is None:
        lens = CircularLens(with_stars(halo, galaxies), galaxies["sigma_crit"])
        ring, separation = lens.einstein_radius(), lens.half_separation(galaxies["asymmetry"])
        return {"ring": ring, "half_separation": separation, "ratio": torch.nan * ring}
    lensed = lens_sources(halo, galaxies, min_magnification)
    return image_shape(lensed["outer"], lensed["inner"]) | {
        "ring": lensed["theta_e"],
        "ratio": lensed["ratio"],
    }
