"""A network's posterior for one cutout, from which a fit of its pixels starts."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.fit.coordinates import within_limits
from sbi_lens.imaging.network.stamps import USUAL_RING, cutout_stamp
from sbi_lens.runtime.columns import Columns

if TYPE_CHECKING:  # sbi takes seconds to import
    from sbi_lens.imaging.network.estimator import ImageEstimator, Sight


@dataclass(frozen=True)
class Guide:
    network: "ImageEstimator"
    sight: "Sight"

    @property
    def size(self) -> int:
        return len(self._gaussian[0])

    def scenes(self, normal: Tensor) -> Columns:
        """The draws that rows of unit normals stand for, in the Gaussian with its moments."""
        mean, root = self._gaussian
        return self._scenes(mean + normal @ root.T)

    @cached_property
    def best(self) -> Columns:
        return self._scenes(self._gaussian[0][None])

    @property
    def modes(self) -> Columns:
        """The middle of each of its components, from the likeliest."""
        shares, means, _ = self.sight.parts[0]
        means = means[0, shares[0].argsort(descending=True)].double()
        rest = self._gaussian[0][means.shape[1] :].expand(len(means), -1)
        return self._scenes(torch.cat([means, rest], 1))

    @cached_property
    def _gaussian(self) -> tuple[Tensor, Tensor]:
        means, covariances = zip(*(part.moments() for part in self.sight.parts), strict=True)
        roots = (torch.linalg.cholesky(covariance[0]) for covariance in covariances)
        return torch.cat(means, 1)[0], torch.block_diag(*roots)

    def _scenes(self, latent: Tensor) -> Columns:
        found = self.sight.view.from_network(self.network.scenes_of(latent[None]))
        return within_limits({name: values[0] for name, values in found.items()})


def guide_for(
    network: "ImageEstimator", cutout: Cutout, centre: complex, size: float | None = None
) -> Guide:
    """`centre` and `size` are rough guesses at the lens's centre and Einstein radius."""
    stamp = cutout_stamp(cutout, centre)
    one = torch.ones_like(stamp["depth"])
    return Guide(network, network.see(stamp, one * centre, one * (size or USUAL_RING))[0])
