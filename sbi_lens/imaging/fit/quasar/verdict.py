"""Why a lensed quasar with flexible light cannot be trusted."""

import torch

from sbi_lens.imaging.fit import arc_verdict, verdict
from sbi_lens.imaging.fit.band_model import BandModel
from sbi_lens.imaging.fit.settings import Tolerances
from sbi_lens.imaging.fit.sharpening import Joint
from sbi_lens.imaging.model.scene import as_columns, point

_MOST_STRAIN, _MOST_MISS = 35.0, 0.02  # chi2 under the mass's prior; arcsec
_POINTED, _WIDEST = 0.4, 1.6  # of an image's central pixel; the rebuilt PSF over the given one
_SEEN, _UNSEEN, _MICROLENSED, _NEAR_CAUSTIC = 5.0, 20.0, 0.1, 15.0  # sigma; a share; a gain


def fault(joint: Joint, tolerances: Tolerances) -> str | None:
    lead = joint.bands[0]
    assert joint.ties
    if not _shows_points(lead):
        return verdict.NO_QUASAR_FOUND
    if outside := verdict.coverage_fault(lead.cutout, as_columns("image", joint.ties.positions)):
        return outside
    if misfit := arc_verdict.pixel_fault(joint, tolerances):
        return misfit
    if joint.ties.widened_for(joint.scene).errors.min() > _MOST_MISS:
        return f"poor fit: {verdict.CANNOT_MAKE}. Look for a second deflector"
    if _mass_strain(joint) > _MOST_STRAIN:
        return (
            "unlikely mass: the images need a shape, a shear or a centre far from the light's. "
            "Look for a second deflector, and give any outside the cutout in perturber_table"
        )
    return verdict.count_fault(_lacks_images(joint))


def _shows_points(band: BandModel) -> bool:
    """A compact galaxy's images can also be fitted so: with much host, or with a far wider PSF."""
    quasar = band.foreground.quasar
    assert quasar
    cores = quasar.stars.radius < 1.5
    own, host = ((cores * light).sum((1, 2)) for light in (band.quasar_light, band.arcs))
    wider = (quasar.cutout.psf.kernel.square().sum() / band.cutout.psf.kernel.square().sum()).sqrt()
    variances = band.likelihood.noise.amplitudes(band.residuals)[1]
    seen = quasar.fluxes > _SEEN * quasar.flux_errors(variances)
    return (
        int((seen & (own > _POINTED * (own + host.clamp(min=0)))).sum()) >= 2
        and float(wider) < _WIDEST
    )


def _mass_strain(joint: Joint) -> float:
    space = joint.prior.space(joint.mass)
    pulls = (space.points(joint.scene)[0] - space.mean) / space.sigma
    return float(pulls[[name != "gamma" for name in space.names]].square().sum())


def _lacks_images(joint: Joint) -> bool:
    """Whether the lens makes an image that not even microlensing would hide, where none was seen.

    Near a caustic, a slight move of the quasar would undo a pair.
    """
    ties, cutout = joint.ties, joint.bands[0].cutout
    assert ties
    images, gains = joint.mass.images(joint.scene, point(joint.scene, "source").item())
    if len(images) <= ties.positions.shape[1]:
        return False
    nearest = (ties.positions[0, :, None] - images).abs().argmin(1)
    flux = gains.abs() * (ties.fluxes[0] / gains[nearest].abs()).median() * _MICROLENSED
    near = (
        cutout.grid - images[:, None, None]
    ).abs() < 2 * cutout.psf.core_sigma * cutout.pixel_scale
    noise = (near * joint.bands[0].likelihood.noise.sigma ** -2).sum((1, 2)).rsqrt() * near.sum(
        (1, 2)
    )
    plain = (flux > _UNSEEN * noise) & (gains.abs() < _NEAR_CAUSTIC)
    return bool(plain.index_fill(0, nearest, torch.tensor(False)).any())
