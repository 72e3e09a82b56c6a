"""Measured time delays, tied to the images of a model.

Delays are the model's Fermat potentials times one distance. Their ratios constrain the model, and
each draw of the model then gives that distance with a Gaussian error.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from sbi_lens.imaging.data.cutout import LABELS, Cutout, Unfit
from sbi_lens.physics.distances import DAYS
from sbi_lens.runtime.columns import Columns

_FARTHEST = 0.25  # of the lens's size: how rough a given position may be


def nearest_images(given: Tensor, images: Tensor, worth: Tensor | None = None) -> dict[int, int]:
    """One image for each rough position that has one near. Those of more `worth` are preferred."""
    placed = given if len(given) > 1 else images
    limit = _FARTHEST * (placed[:, None] - placed).abs().max() / 2
    apart = ((given[:, None] - images).abs() / limit).square().clamp(max=1)
    cost = apart if worth is None else (apart - 3 * worth).where(apart < 1, 1.0)
    pairs = zip(*linear_sum_assignment(cost.cpu().numpy()), strict=True)
    return {int(i): int(image) for i, image in pairs if apart[i, image] < 1}


def match_labels(cutout: Cutout, images: Tensor) -> dict[int, int]:
    """The model's image for each label that has a position."""
    labels = cutout.positions.isfinite().nonzero()[:, 0].tolist()
    matched = {labels[i]: n for i, n in nearest_images(cutout.positions[labels], images).items()}
    if missing := [LABELS[label].upper() for label in labels if label not in matched]:
        near = ", ".join(missing)
        raise Unfit(f"positions disagree: no quasar image was found near {near}. Check x and y")
    return matched


@dataclass(frozen=True)
class Delays:
    first: int  # the model's index of the image that they count from
    others: list[int]
    values: Tensor  # as combinations whose errors are independent and 1
    whitening: Tensor  # makes those from delays

    @classmethod
    def tie(cls, cutout: Cutout, images: Tensor) -> "Delays | None":
        image_of = match_labels(cutout, images)
        timed = [label for label in image_of if cutout.delays[label].isfinite()]
        if not timed or cutout.delays_from not in image_of:
            return None
        first, *others = (image_of[label] for label in (cutout.delays_from, *timed))
        correlation = cutout.delays.new_tensor(cutout.delay_correlation or np.eye(len(LABELS)))
        root = torch.linalg.cholesky(correlation[timed][:, timed])
        whitening = root.inverse() / cutout.delay_errors[timed]
        return cls(first, others, whitening @ cutout.delays[timed], whitening)

    def distance(self, fermat: Tensor) -> Columns:
        """The time-delay distance in Mpc for no kappa_ext, and the delays' error in it."""
        per_mpc = self._per_mpc(fermat)
        precision = per_mpc.square().sum(1)
        best = per_mpc @ self.values / precision
        return {"ddt_model": best, "ddt_model_err": precision.rsqrt()}

    def residuals(self, fermat: Tensor) -> Tensor:
        best = self.distance(fermat)["ddt_model"]
        return best[:, None] * self._per_mpc(fermat) - self.values

    def _per_mpc(self, fermat: Tensor) -> Tensor:
        return (
            DAYS
            * (fermat[:, self.others] - fermat[:, self.first, None]).double()
            @ self.whitening.T
        )
