"""The galaxies around a lensed quasar, and their masses.

Whatever may be a neighbour gets light and mass early, since a model without it can run far astray.
One that the host then accounts for loses its light, and one that bends no rays loses its mass.
"""

from dataclasses import replace

import torch

from sbi_lens.imaging.data.filters import smooth
from sbi_lens.imaging.fit.band_model import BandModel
from sbi_lens.imaging.fit.blobs import Blob, find_blobs
from sbi_lens.imaging.fit.foreground import FittedGalaxy, blob_width
from sbi_lens.imaging.fit.neighbours import fit_neighbour, neighbours_in, possible_satellites
from sbi_lens.imaging.fit.sharpening import Joint
from sbi_lens.imaging.model.mass import Mass, Satellite
from sbi_lens.imaging.model.source import FlexibleSource

_RING, _MOST_NEW = 0.2, 4  # Einstein radii, within which a blob is taken for the host's; a count
_LEAST_SHARE = 0.5  # of its light, that a neighbour must keep
_HEAVIER, _WEIGHS = 1.5, 2.0  # a satellite's prior, over what its light suggests; sigma
_SAME_PLACE = 0.15  # arcsec


def neighbours_now(band: BandModel, search: bool) -> tuple[FittedGalaxy, ...]:
    """Those known, fitted again; and with `search`, any more."""
    foreground, kept = band.foreground, []
    lights = foreground.neighbours_as_fitted(band.pattern_amplitudes)
    for known, image, light in zip(
        foreground.neighbours, foreground.neighbour_images, lights, strict=True
    ):
        if (light * image).sum() > _LEAST_SHARE * image.square().sum():
            own = replace(
                band.cutout, image=light + band.residuals, noise=band.likelihood.noise.sigma
            )
            kept.append(fit_neighbour(own, known))
    new = neighbours_in(band, _blobs(band) if search else [])[len(foreground.neighbours) :]
    return (*kept, *new)


def _blobs(band: BandModel) -> list[Blob]:
    """Round patches that the host leaves; and outside the ring, patches of any shape."""
    foreground, cutout, theta_e = band.foreground, band.cutout, band.scene["theta_e"].item()
    centre, quasar = foreground.lens.centre, foreground.quasar
    assert quasar

    def above(share: float, nearest: float, round_only: bool) -> list[Blob]:
        sigma = torch.hypot(foreground.sigma, share * smooth(band.arcs.abs(), blob_width(cutout)))
        return find_blobs(cutout, band.residuals, sigma, centre, nearest, round_only)

    if isinstance(band.likelihood.light, FlexibleSource):
        found = above(0.25, 0.2 + 3 * quasar.core, True)
        others = above(1.0, (1 + _RING) * theta_e, False)
        found += [b for b in others if all(abs(b.position - o.position) > o.reach for o in found)]
    else:  # a smooth host bends towards a satellite, so even a patch that it half makes counts
        found = above(0.0, 0.2 + 3 * quasar.core, True)
    taken = [*quasar.positions.tolist(), *(each.centre for each in foreground.neighbours)]
    return [
        blob
        for blob in found
        if min(abs(place - blob.position) for place in taken) > 4 * quasar.core
        and abs(abs(blob.position - centre) / theta_e - 1) > _RING
    ][:_MOST_NEW]


def weighing(joint: Joint) -> list[complex]:
    """The places of the satellites that have shown a mass."""
    return [
        part.position
        for part in joint.mass.satellites
        if joint.scene[part.radius].item() > _WEIGHS * joint.formal_error(part.radius)
    ]


def with_satellites(joint: Joint, only: list[complex] | None) -> Joint:
    """For the leading band's neighbours as they now are, or for those near some places."""
    scene, before = dict(joint.scene), joint.mass.satellites
    radii = {part.position: scene.pop(part.radius) for part in before}
    mass = Mass(tuple(part for part in joint.mass.components if part not in before))
    for place, expected in possible_satellites(joint.bands[0].foreground, scene["theta_e"].item()):
        if only is None or any(abs(place - other) < _SAME_PLACE for other in only):
            part = Satellite(len(mass.satellites) + 1, place, _HEAVIER * expected)
            known = (radius for at, radius in radii.items() if abs(at - place) < _SAME_PLACE)
            scene[part.radius] = next(
                known,
                torch.full_like(scene["theta_e"], expected / 2),
            )
            mass = mass.plus(part)
        else:
            joint = replace(joint, unweighed=max(joint.unweighed, expected))
    return joint.with_mass(mass, scene)
