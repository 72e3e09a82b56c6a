"""Why a lens with flexible light cannot be trusted.

A flexible source fits almost anything to the noise. So these ask whether the pixels show one source
more than once, and whether an ordinary galaxy would make those images.
"""

import math

import torch

from sbi_lens.imaging.fit.band_model import BandModel
from sbi_lens.imaging.fit.runoff import Finalist
from sbi_lens.imaging.fit.settings import Tolerances
from sbi_lens.imaging.fit.sharpening import Joint
from sbi_lens.imaging.fit.verdict import NO_ARCS

_LEAST_EVIDENCE = 70.0  # in chi2; galaxies without arcs reach about 60
_COUNTER_IMAGE, _SMOOTH_COUNTER_IMAGE = 4.5, 3.5  # sigma, with a flexible and a smooth source
_MOST_STRAIN, _MOST_MISSING = 35.0, 12.0  # chi2 under the mass's prior; sigma
_MOST_DRIFT, _MOST_LATE_DRIFT, _MOST_UNSURE = 0.17, 0.13, 0.08  # of the Einstein radius
_RIVAL_APART, _RIVAL_BEHIND, _RIVAL_CLEARER = 0.1, 25.0, 2.0  # of the radius; chi2; a ratio
_LEAST_POSITIVE = 0.92  # of the arcs' squared signal to noise
_RING = 1.6  # Einstein radii
_MASK = "Mask what is no arc, or give theta_e_guess"


def evidence(joint: Joint) -> float:
    """The gain in chi2 from having a source at all, less what its freedom costs."""
    return sum(float(band.likelihood.data.square().sum()) for band in joint.bands) - joint.cost


def shows_arcs(joint: Joint) -> bool:
    return evidence(joint) > 0.7 * _LEAST_EVIDENCE


def counter_image(joint: Joint) -> float:
    """The signal to noise of the fainter side of the lens, over all bands."""
    sides = torch.tensor([band.sides for band in joint.bands]).clamp(min=0)
    return float(sides.norm(dim=0).min())


def chi2(joint: Joint, within: float = math.inf) -> float:
    """Per pixel, for the noise as measured, within so many Einstein radii of the lens."""
    squares = []
    for band, grain in zip(joint.bands, joint.grains, strict=True):
        radius = (band.cutout.grid - band.foreground.lens.centre).abs()
        near = band.cutout.good & (radius < within * joint.scene["theta_e"])
        squares.append(pulls(band, grain.scatter / grain.scale)[near] ** 2)
    return float(torch.cat(squares).mean())


def pulls(band: BandModel, share: float) -> torch.Tensor:
    """`share` of the noise that the fit assumes is a single pixel's own."""
    variance = band.foreground.pixel_sigma**2 + (0.02 * band.arcs) ** 2
    return (
        band.residuals
        / (variance - (1 - share**2) * band.cutout.noise**2).nan_to_num(math.inf).sqrt()
    )


def pixel_fault(joint: Joint, tolerances: Tolerances) -> str | None:
    if (misfit := max(chi2(joint), chi2(joint, _RING))) > tolerances.max_chi2:
        return f"poor fit: chi2 is {misfit:.2f} a pixel. Check the PSF, and mask what is no arc"
    return None


def fault(joint: Joint, finalists: list[Finalist], tolerances: Tolerances) -> str | None:
    theta_e, start = joint.scene["theta_e"].item(), finalists[0].start
    if not evidence(joint) > _LEAST_EVIDENCE:
        return f"{NO_ARCS}: nothing beside the galaxy stands out. Try a deeper or a bluer image"
    if not start.inside:
        return "cutout too small: the model puts an image beyond its pixels. Cut a larger one"
    smooth = start.counter_image * math.sqrt(finalists[0].support / start.score)
    if not (counter_image(joint) > _COUNTER_IMAGE and smooth > _SMOOTH_COUNTER_IMAGE):
        return (
            "no counter-image: light shows on one side of the galaxy alone, which needs no lens. "
            "Try a deeper or a bluer image"
        )
    if misfit := pixel_fault(joint, tolerances):
        return misfit
    if joint.missing > _MOST_MISSING:
        return f"poor fit: the data lack part of the arcs, by {joint.missing:.0f} sigma. {_MASK}"
    if max(band.positive_share for band in joint.bands) < _LEAST_POSITIVE:
        return f"poor fit: the source has negative light, so it is fitting the lens's own. {_MASK}"
    if joint.strain > _MOST_STRAIN:
        return (
            "unlikely mass: the arcs need a shape, a shear or a centre far from the light's. Look "
            "for a second deflector, or mask what is no arc"
        )
    whole = finalists[0].whole_radius(joint)
    # One that lost on cost is still a rival if it shows a far clearer counter-image.
    clearer = _RIVAL_CLEARER * start.counter_image
    rivals = [
        each.theta_e
        for each in finalists[1:]
        if each.behind < _RIVAL_BEHIND or each.start.counter_image > clearer
    ]
    rivals = [radius for radius in rivals if abs(radius / whole - 1) > _RIVAL_APART]
    rivals += [start.simple_radius] * (abs(start.simple_radius / whole - 1) > _MOST_DRIFT)
    rivals += [start.theta_e] * (abs(start.theta_e / whole - 1) > _MOST_LATE_DRIFT)
    if rivals:
        return (
            f"ambiguous: Einstein radii of {theta_e:.2f} and {rivals[0]:.2f} arcsec both fit. Add "
            "another band, or mask what is no arc"
        )
    if not joint.formal_error("theta_e") < _MOST_UNSURE * theta_e:
        return "arcs too faint: they do not fix the Einstein radius. Try a deeper or a bluer image"
    return None
