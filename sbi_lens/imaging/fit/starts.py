"""Guesses at which peaks are the quasar's images, each with a scene that makes them."""

from itertools import combinations

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.fit.guide import Guide
from sbi_lens.imaging.fit.likelihood import AmplitudePrior, ImageLikelihood
from sbi_lens.imaging.fit.magnitudes import SHARED, rescaled
from sbi_lens.imaging.fit.peaks import Peaks
from sbi_lens.imaging.model.scene import as_columns, point, quasar_rays, solve
from sbi_lens.imaging.model.sersic_light import SersicScene
from sbi_lens.physics.lens_equation import MAX_IMAGES
from sbi_lens.runtime.columns import Columns, concatenate, take
from sbi_lens.runtime.random import Random

CORE = 0.18  # Einstein radii, within which a peak cannot be told from the lens's own
_MOST_PEAKS, _STEPS, _DRAWS = 6, 6, 64
_GUIDE_WIDENING = 1.5
_UNEXPLAINED = 60.0  # chi2 for a peak or an image as strong as the strongest, without the other
_UNSOLVED = 15.0
_FLUX_ERROR = 0.3  # of the network's guess
_LEAST_SHARE = 0.05


def starting_scenes(cutout: Cutout, guide: Guide, peaks: Peaks) -> list[Columns]:
    """Scenes with all their images, from the most to the least likely.

    The guide is bent to pass through each set of peaks, and the lens equation then adds any image
    that is too faint or too blended to be a peak.
    """
    width = cutout.psf.core_sigma * cutout.pixel_scale
    best = guide.best
    peaks = peaks.away_from(point(best, "center").item(), CORE * best["theta_e"].item())
    given = cutout.positions[cutout.positions.isfinite()]
    points = torch.cat([given, peaks.positions[:_MOST_PEAKS]])
    found = range(len(given), len(points))
    sets = [chosen for n in range(1, MAX_IMAGES + 1) for chosen in combinations(found, n)]
    sets += [tuple(range(len(given)))] * (len(given) > 1)
    if not sets:
        return []
    used = torch.tensor([[i in chosen for i in range(len(points))] for chosen in sets])
    scenes, cost = _through(guide, points, used.to(points.device) / (0.2 * width))

    # Near a caustic the guide may be on the wrong side, so each set also stands as it is.
    padded = torch.cat([points, points.new_full((1,), complex(torch.nan, torch.nan))])
    alone = padded[torch.tensor([[*chosen, *[-1] * (MAX_IMAGES - len(chosen))] for chosen in sets])]
    images = torch.cat([solve(scenes)[0][:, :MAX_IMAGES], alone])
    scenes, cost = concatenate([scenes, scenes]), torch.cat([cost, cost + _UNSOLVED])
    number = images.isfinite().sum(1)
    strength = quasar_rays(scenes | as_columns("image", images)).magnification.abs().nan_to_num(0.0)
    known = torch.cat([given, peaks.positions])
    weights = torch.cat([given.real.new_ones(len(given)), peaks.strengths / peaks.strengths[:1]])
    apart = (images[..., None] - known).abs().nan_to_num(torch.inf)
    unmatched = 1 - torch.exp(-0.5 * (apart / (1.5 * width)) ** 2)
    cost += _UNEXPLAINED * (unmatched.amin(1) * weights).sum(1)
    cost += _UNEXPLAINED * (unmatched.amin(2) * strength / strength.amax(1, keepdim=True)).sum(1)

    # How far each set's images lie, at most, from the nearest of each other set's.
    gaps = (images[:, None, :, None] - images[None, :, None]).abs().nan_to_num(torch.inf).amin(3)
    gaps = gaps.where(images.isfinite()[:, None], 0.0).amax(2)
    alike = ((gaps < width / 2) & (number[:, None] == number)).tolist()
    rows, sizes = list[int](), number.tolist()
    for row in cost.nan_to_num(torch.inf).argsort().tolist():
        if sizes[row] > 1 and not any(alike[row][other] for other in rows):
            rows.append(row)
    # The best double and the best quad are better second tries than a near twin of the first.
    early = [*rows[:1], *(next((r for r in rows if sizes[r] == n), None) for n in (2, MAX_IMAGES))]
    return [
        take(scenes, slice(row, row + 1)) | as_columns("image", images[row : row + 1, : sizes[row]])
        for row in sorted(rows, key=lambda row: row not in early)
    ]


def sersic_likelihood(cutout: Cutout, noise: PixelNoise) -> ImageLikelihood:
    return ImageLikelihood(cutout, cutout.camera, noise, SersicScene())


def with_amplitudes(cutout: Cutout, scene: Columns, noise: Tensor) -> Columns:
    """The scene with the magnitudes that fit the pixels best for its shapes."""
    quasar, gain = "quasar_mag" in scene, 2.5 * quasar_rays(scene).magnification.abs().log10()
    scene = scene | {"image_mag": scene["quasar_mag"][:, None] - gain} if quasar else scene
    # Solved about the guess, so that a blended pair stays near it.
    mean = gain.new_ones(1, len(SHARED) + quasar * gain.shape[1])
    prior = AmplitudePrior(mean, _FLUX_ERROR * mean)
    prior.mean[:, 0], prior.width[:, 0] = scene["background"], 0.0
    factors = sersic_likelihood(cutout, PixelNoise(noise)).solve_under(scene, prior).factors
    factors[:, 1:].clamp_(min=_LEAST_SHARE)
    scene = rescaled(scene, factors)
    return scene | {"quasar_mag": (scene["image_mag"] + gain).mean(1)} if quasar else scene


def likeliest_draw(cutout: Cutout, guide: Guide, random: Random) -> Columns:
    """Of some draws of a lens without a quasar, the one whose arcs best match the pixels."""
    scenes = guide.scenes(random.normal(_DRAWS, guide.size).double())
    scenes |= as_columns("image", solve(scenes)[0][:, :MAX_IMAGES])
    noise = PixelNoise(torch.hypot(cutout.noise, 0.1 * cutout.image))
    chi2 = sersic_likelihood(cutout, noise).solve(scenes).chi2
    return take(scenes, chi2.nan_to_num(torch.inf).argmin()[None])


def with_source_images(scene: Columns) -> Columns:
    """One row, with the images of its source's centre. There is always at least one."""
    images = solve(scene)[0][0, :MAX_IMAGES]
    images = images[images.isfinite()]
    outer = point(scene, "center") + point(scene, "source") + scene["theta_e"]
    return scene | as_columns("image", (images if len(images) else outer)[None])


def _through(guide: Guide, points: Tensor, weights: Tensor) -> tuple[Columns, Tensor]:
    """For each row of weights, the guide's likeliest scene with images there, and its chi2."""
    size = guide.size
    eye = torch.eye(size, dtype=torch.float64, device=points.device)
    nudges = torch.cat([eye[:1] * 0, 1e-4 * eye])
    normal = eye.new_zeros(len(weights), size)
    for step in range(_STEPS + 1):
        scenes = guide.scenes(_GUIDE_WIDENING * (normal[:, None] + nudges).flatten(0, 1))
        rays = quasar_rays(scenes | as_columns("image", points.expand(len(scenes["gamma"]), -1)))
        miss = (rays.source - point(scenes, "source")[:, None]).reshape(len(weights), size + 1, -1)
        miss = torch.view_as_real(miss * weights[:, None]).flatten(2).nan_to_num(0.0)
        if step < _STEPS:
            slopes = (miss[:, 1:] - miss[:, :1]) / 1e-4
            downhill = -normal - (slopes @ miss[:, 0, :, None])[..., 0]
            change = torch.linalg.solve(slopes @ slopes.mT + eye, downhill)
            normal = normal + change * (4 / change.norm(dim=1, keepdim=True)).clamp(max=1)
    chi2 = normal.square().sum(1) + miss[:, 0].square().sum(1)
    return take(scenes, slice(None, None, size + 1)), chi2
