"""The best model of a lens with flexible light, as draws, numbers and pictures."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.fit import arc_verdict, verdict
from sbi_lens.imaging.fit.band_model import BandModel
from sbi_lens.imaging.fit.field import Field
from sbi_lens.imaging.fit.foreground import FittedGalaxy, Foreground
from sbi_lens.imaging.fit.lens_fit import LensFit
from sbi_lens.imaging.fit.modelling_error import unconfined_draws, under_prior
from sbi_lens.imaging.fit.photometry import sersic_summary
from sbi_lens.imaging.fit.pictures import band_pictures, curves, source_picture
from sbi_lens.imaging.fit.runoff import Finalist
from sbi_lens.imaging.fit.sharpening import Joint
from sbi_lens.imaging.model.scene import as_columns, point
from sbi_lens.imaging.model.source import FlexibleSource, Host
from sbi_lens.inference.results import OK
from sbi_lens.runtime.columns import Columns, concatenate, n_rows, to_device
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random


def summarise(joint: Joint, field: Field, winner: Finalist, n: int, random: Random) -> LensFit:
    lead, prior = joint.bands[0], joint.prior
    drift = winner.whole_radius(joint) - winner.start.simple_radius
    wide = unconfined_draws(joint, drift, n, random)
    draws, effective = under_prior(wide, prior, n, random)
    source = lead.source_peak
    images = joint.mass.images(joint.scene, source)[0]
    best = joint.scene | as_columns("image", images[None])
    best |= as_columns("source", images.new_tensor([source]))
    fit = described(joint, field, best, draws, random)
    status = verdict.prior_fault(prior.stated, joint.scene, wide) or verdict.sampling_fault(
        effective, n // 5
    )
    more = {"counter_image_snr": arc_verdict.counter_image(joint), "ess": effective}
    return replace(fit, status=status or OK, diagnostics=fit.diagnostics | more)


def described(joint: Joint, field: Field, best: Columns, draws: Columns, random: Random) -> LensFit:
    """The best scene and the mass's draws, with the lens's light, the pictures and the noise."""
    lead, shift = joint.bands[0], joint.mass.source_shift(joint.scene)
    light, light_draws = sersic_summary(lead, field, n_rows(draws), random)
    # A band's offset is in its picture, and is no part of the lens.
    draws = {name: values for name, values in draws.items() if not name.startswith("band")}
    best, draws = best | light, draws | light_draws
    best["sky_level"] = torch.tensor(
        [(lead.unlensed_light - lead.foreground.image)[lead.cutout.good].median()]
    )

    bands, grain = [], joint.grains[0]
    for band, each in zip(joint.bands, joint.grains, strict=True):
        pulls = arc_verdict.pulls(band, each.scatter / each.scale)
        pictures = band_pictures(
            band.cutout, band.unlensed_light, band.arcs + band.quasar_light, pulls
        )
        pictures |= source_picture(band.source_at, *_source_view(lead), joint.scene)
        bands.append((_as_fitted(band), pictures | curves(joint.scene)))
    snr = torch.stack([(band.arcs / band.cutout.noise).norm() for band in joint.bands]).norm()
    diagnostics = {
        "chi2": arc_verdict.chi2(joint),
        "arc_snr": float(snr),
        "n_satellites": len(joint.mass.satellites),
        "n_neighbours": len(lead.foreground.neighbours),
        "noise_scale": grain.scatter,
        "noise_correlation": grain.correlation,
    }
    gaussians = {"lens": _galaxies(lead.foreground), "source": _source(lead, shift)}
    return LensFit(
        OK,
        to_device(best, CPU),
        to_device(draws, CPU),
        bands,
        diagnostics,
        {name: to_device(columns, CPU) for name, columns in gaussians.items()},
        joint.prior.stated,
    )


def _as_fitted(band: BandModel) -> Cutout:
    """The cutout, with the registration that the fit found."""
    registration = band.cutout.registration
    shift = registration.to_shared(band.scene, band.cutout.grid.new_zeros(1)).item()
    return replace(band.cutout, registration=replace(registration, shift=shift))


def _source_view(band: BandModel) -> tuple[complex, float]:
    """The middle and the half side of a box that holds the source's light and the lens's centre."""
    x, y = (values.flatten() for values in band.solution.sight.source_plane)
    weights = band.ray_weights.flatten()
    spread = math.sqrt(float(weights @ (torch.complex(x, y) - band.source_centre).abs() ** 2))
    theta_e, offset = band.scene["theta_e"].item(), abs(band.source_centre)
    return 0.6 * band.source_centre, min(
        max(2.5 * spread + 0.6 * offset, 0.3 * theta_e), 1.5 * theta_e
    )


def _galaxies(foreground: Foreground) -> Columns:
    def listed(galaxy: FittedGalaxy) -> Tensor:
        flux, widths, shapes = galaxy.gaussians
        place = [torch.full_like(flux, part) for part in (galaxy.centre.real, galaxy.centre.imag)]
        return torch.stack([flux, widths, shapes.real.float(), shapes.imag.float(), *place])[
            :, flux > 0
        ]

    rows = torch.cat([listed(each) for each in (foreground.lens, *foreground.neighbours)], 1)
    return dict(zip(("flux", "width", "e1", "e2", "x", "y"), rows, strict=True))


def _source(band: BandModel, shift: complex) -> Columns:
    source, solution, scene = band.likelihood.light, band.solution, band.solution.sight.single
    assert isinstance(source, FlexibleSource)

    def listed(flux: Tensor, widths: Tensor, places: Tensor, shape: complex) -> Columns:
        places = places.expand_as(flux) + point(scene, "center").item() + shift
        shapes = {"e1": 0 * flux + shape.real, "e2": 0 * flux + shape.imag}
        return {"flux": flux, "width": widths, "x": places.real, "y": places.imag} | shapes

    centres, scale, shape = source.frame.undone(solution.sight, source.centres)
    widths, amplitudes = scale * source.widths, solution.amplitudes[0]
    flux = 2 * math.pi * widths**2 * source.peaks * amplitudes[: len(widths)]
    parts = [listed(flux, widths, centres, shape)]
    if isinstance(source, Host):
        flux, widths = source.smooth.gaussians(scene)
        shape = complex(scene["source_e1"].item(), scene["source_e2"].item())
        parts.append(listed(flux * amplitudes[-1], widths, point(scene, "source"), shape))
    return concatenate(parts)
