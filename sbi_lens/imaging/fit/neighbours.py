"""Galaxies beside the lens: their light, and which of them may also bend the arcs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.filters import peaks, significance, smooth
from sbi_lens.imaging.fit.band_model import BandModel
from sbi_lens.imaging.fit.blobs import Blob
from sbi_lens.imaging.fit.foreground import FittedGalaxy, Foreground, blob_width, fit_galaxy

_SIGNIFICANT, _MOST_NEIGHBOURS = 6.0, 10
_LIGHTEST, _HEAVIEST, _FARTHEST, _MOST_SATELLITES = 0.04, 0.5, 2.0, 2  # Einstein radii; a count


def neighbours_in(band: BandModel, blobs: Sequence[Blob] | None = None) -> tuple[FittedGalaxy, ...]:
    """Those known, and one for each of these blobs; or else for each peak left unexplained."""
    cutout, found = band.cutout, list(band.foreground.neighbours)
    left, width, lens = band.residuals, blob_width(cutout), band.foreground.lens
    # On an arc, a residual is far likelier the model's own than a galaxy's.
    sigma = torch.hypot(band.foreground.sigma, 0.5 * smooth(band.arcs.abs(), width))
    apart, waiting = 2 * width * cutout.pixel_scale, [(b.position, b.reach) for b in blobs or ()]
    while len(found) < _MOST_NEIGHBOURS and (waiting or blobs is None):
        if not waiting:
            strength = significance(left, sigma, width)
            strength *= peaks(strength) & ((cutout.grid - lens.centre).abs() > 0.2 + apart)
            for known in found:
                strength *= (cutout.grid - known.centre).abs() > apart
            if (height := float(strength.mul_(cutout.good).max())) < _SIGNIFICANT:
                break
            position = complex(cutout.grid.flatten()[strength.argmax()])
            waiting = [(position, apart * (0.5 + 0.3 * math.log(height)))]
        position, reach = waiting.pop(0)
        found.append(fit_neighbour(replace(cutout, image=left, noise=sigma), position, 1.5 * reach))
        image = Foreground(cutout, found[-1]).lens_image
        left, sigma = left - image, torch.hypot(sigma, 0.1 * image)
    return tuple(found)


def fit_neighbour(
    cutout: Cutout, start: FittedGalaxy | complex, reach: float = 0.0
) -> FittedGalaxy:
    """Again, or for the first time at a position and out to `reach`."""
    known = isinstance(start, FittedGalaxy)
    centre, reach = (
        (start.centre, start.reach) if isinstance(start, FittedGalaxy) else (start, reach)
    )
    return fit_galaxy(
        cutout.circle(centre, 4 / 3 * reach), "neighbour", start, reach, 1 if known else 3, 1
    )


def possible_satellites(foreground: Foreground, theta_e: float) -> list[tuple[complex, float]]:
    """Neighbours near the ring, and their Einstein radii were they at the lens's redshift.

    An isothermal sphere's radius goes as its dispersion squared, and so as the root of its
    luminosity, by the Faber-Jackson relation.
    """
    lens, found = foreground.lens, []
    total = lens.flux_within(2 * theta_e).sum().clamp(min=1e-30)
    for neighbour in foreground.neighbours:
        ratio = min(math.sqrt(neighbour.flux_within(theta_e).sum() / total), _HEAVIEST)
        if ratio > _LIGHTEST and abs(neighbour.centre - lens.centre) < _FARTHEST * theta_e:
            found.append((neighbour.centre, ratio * theta_e))
    return sorted(found, key=lambda each: -each[1])[:_MOST_SATELLITES]
