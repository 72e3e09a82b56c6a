"""Many lenses at once, from their stamps to posterior draws and verdicts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from scipy.stats import chi2
from torch import Tensor

from sbi_lens.imaging.fit.settings import Tolerances
from sbi_lens.imaging.model.scene import point, solve
from sbi_lens.imaging.model.scene_prior import LIMITS, Modulus, ScenePrior
from sbi_lens.imaging.network import latents
from sbi_lens.imaging.network.conditioning import Narrowing, image_misses
from sbi_lens.imaging.network.marks import first_guesses
from sbi_lens.inference.ensemble import assimilated, balanced_normals
from sbi_lens.inference.priors import Distribution, LogUniform, Rayleigh, TruncatedNormal, bounds
from sbi_lens.inference.results import OK
from sbi_lens.runtime.columns import Columns, batch_pixels

if TYPE_CHECKING:  # sbi takes seconds to import
    from sbi_lens.imaging.network.estimator import ImageEstimator, Sight

DRAWS = 256
_SUBSTRUCTURE = 0.01  # arcsec; the usual miss of rays where satellites and multipoles are left out
_MOST_UNSURE, _RARE = 0.15, 1e-5  # of the Einstein radius; a good lens's chance of failing a test
_MOST_ADRIFT = 0.07  # of the Einstein radius; the error of a quasar's lens's centre
_RADIUS_ERROR = 0.03  # relative; what real lenses scatter by beyond their mocks
_LEAST_PIXELS, _SAMPLES = 100, 2**11
_REFINE = "Fit it with --refine"


def batch_size(device: torch.device) -> int:
    return batch_pixels(device) // _SAMPLES


class NetworkFits(NamedTuple):
    statuses: list[str]
    draws: Columns  # (lens, draw), with each one's `lag`
    values: Columns  # `novelty` and `n_images`
    prior: ScenePrior  # that the draws are under


@dataclass(frozen=True)
class NetworkFitter:
    network: "ImageEstimator"
    prior: ScenePrior
    tolerances: Tolerances
    real: bool = False  # whether the lenses are, and so unlike any mock in some way

    @torch.inference_mode()
    def __call__(self, stamps: Columns, marks: Columns) -> NetworkFits:
        sight, settled = self.network.see(stamps, *first_guesses(stamps, marks))
        narrowing = Narrowing(self.prior, *self.network.training_moments(stamps["pixel_scale"]))
        draws, strain = self._conditioned(sight, narrowing, marks)
        middle = {name: values.median(1).values for name, values in draws.items()}
        given = marks["position"].isfinite().sum(1)
        values = {"novelty": sight.novelty, "n_images": solve(middle)[1].maximum(given)}
        ring, (low, high) = middle["theta_e"], bounds(self.prior.theta_e)
        sigma, timed = draws["theta_e"].std(1), marks["delays"].ne(0).any(1)
        adrift = marks["quasar"] & (point(draws, "center").std(1) > _MOST_ADRIFT * ring)
        freedom = 2 * given + marks["timing"].ne(0).any(2).sum(1) + len(narrowing.used) + 1
        faults = {
            f"no data: fewer than {_LEAST_PIXELS} pixels are usable. Check the mask": (
                stamps["pixels"].nan_to_num(0.0).ne(0).sum((1, 2)) < _LEAST_PIXELS
            ),
            f"unlike the mocks that the network learnt from. {_REFINE}": (
                ~(sight.novelty <= 1) | ~self.network.knows(stamps, ring)
            ),
            f"unsure: the network sees no clear Einstein radius. {_REFINE}": ~(
                sigma < _MOST_UNSURE * ring
            ),
            f"unsure: the network finds no centre for it. {_REFINE}": ~settled | adrift,
            "outside the prior: theta_e. Widen it under [prior]": (
                (ring + 2 * sigma < low) | (ring - 2 * sigma > high)
            ),
            f"poor fit: the pixels disagree with its positions, delays or prior. {_REFINE}": ~(
                strain < strain.new_tensor(chi2.isf(_RARE, freedom.cpu()))
            ),
            "delays disagree: the images arrive in another order. Check their signs": (
                timed & ~(draws["lag"].mean(1) > 0)
            ),
        }
        found = np.vstack([torch.stack(list(faults.values())).cpu(), np.ones(len(ring), bool)])
        statuses = np.array([*faults, OK], object)[found.argmax(0)].tolist()
        return NetworkFits(statuses, draws, values, self._under(narrowing))

    def _conditioned(
        self, sight: "Sight", narrowing: Narrowing, marks: Columns
    ) -> tuple[Columns, Tensor]:
        """The network's draws, moved to agree with all else; and the chi2 which that cost."""
        sizes, device = [part.means.shape[2] for part in sight.parts], sight.novelty.device
        normal, shares = balanced_normals(DRAWS, sum(sizes) + 1, device)
        *normals, ring_pull = torch.split(normal, [*sizes, 1], 1)
        pairs = zip(sight.parts, normals, strict=True)
        mass, *light = (part.draws(shares, own) for part, own in pairs)
        placed, strain = bool(marks["position"].isfinite().any()), 0 * sight.novelty
        stated = "astrometry" in self.tolerances.model_fields_set
        astrometry = self.tolerances.astrometry if stated else _SUBSTRUCTURE

        def scenes(latent: Tensor) -> Columns:
            return sight.view.from_network(self.network.scenes_of(latent))

        if placed or len(narrowing.used):
            scene = scenes(mass)
            misses = [narrowing.misses(scene)]
            misses += [image_misses(scene, marks, astrometry)[0]] if placed else []
            mass, strain = assimilated(mass, torch.cat(misses, 2))
        draws = scenes(torch.cat([mass, *light], 2))
        lag = image_misses(draws, marks, astrometry)[1] if placed else 0 * draws["gamma"]
        if self.real:
            draws["theta_e"] = draws["theta_e"] * torch.exp(_RADIUS_ERROR * ring_pull.T)
        return draws | {"lag": lag}, strain

    def _under(self, narrowing: Narrowing) -> ScenePrior:
        mean, variance = (
            dict(zip(latents.TRAITS, x[0].tolist(), strict=True)) for x in narrowing.moments
        )
        slope = TruncatedNormal(
            truncated_normal=(mean["gamma"], variance["gamma"] ** 0.5, *LIMITS["gamma"])
        )
        stated = "theta_e" in self.prior.model_fields_set
        return ScenePrior(
            theta_e=self.prior.theta_e if stated else LogUniform(log_uniform=LIMITS["theta_e"]),
            gamma=slope if isinstance(self.prior.gamma, Distribution) else self.prior.gamma,
            mass_shape=Modulus(modulus=Rayleigh(rayleigh=(variance["e1"] ** 0.5, 0.85))),
            shear=Modulus(modulus=Rayleigh(rayleigh=(variance["gamma1"] ** 0.5, 0.5))),
        )
