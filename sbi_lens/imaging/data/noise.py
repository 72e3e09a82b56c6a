"""The covariance of a cutout's pixels about its model."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

_FELT = 1e-3  # squared signal to noise, below which a combination of patterns is left out


@dataclass(frozen=True)
class PixelNoise:
    """C = diag(sigma^2) + sum of p p^T over `patterns`: fixed images, each with a unit normal
    amplitude that is so marginalised. With the patterns over sigma as U S V^T,

        C^(-1/2) = (1 - V (1 - (1 + S^2)^(-1/2)) V^T) / sigma.
    """

    sigma: Tensor  # infinite where masked
    patterns: Tensor | None = None  # (patterns, rows, columns)

    @cached_property
    def used(self) -> Tensor:
        """The flat indices of the pixels that are not masked."""
        return self.sigma.flatten().isfinite().nonzero()[:, 0]

    def whiten(self, differences: Tensor) -> Tensor:
        """From images to rows of independent unit normals, one for each used pixel."""
        return self._project(self._pulls(differences))

    def weigh(self, whitened: Tensor) -> Tensor:
        """The transpose of `whiten`. After it, this has applied the inverse of C."""
        return self.spread(self._project(whitened.clone()) * self._weights)

    def spread(self, values: Tensor) -> Tensor:
        """From the used pixels to images, with 0 elsewhere."""
        images = values.new_zeros(*values.shape[:-1], self.sigma.numel())
        return images.index_copy_(-1, self.used, values).unflatten(-1, self.sigma.shape)

    def amplitudes(self, differences: Tensor) -> tuple[Tensor, Tensor]:
        """The patterns' posterior means and variances, given one image."""
        pulls, strengths, axes = self._spectrum
        covariance = (axes / (1 + strengths)) @ axes.T
        mean = covariance @ (pulls @ self._pulls(differences).double())
        return mean.float(), covariance.diag().float()

    def explained(self, differences: Tensor) -> Tensor:
        """As much of one image as the patterns account for."""
        if self.patterns is None:
            return torch.zeros_like(differences)
        return torch.tensordot(self.amplitudes(differences)[0], self.patterns, 1)

    @property
    def leverage(self) -> Tensor:
        """The share of each pixel's own noise that the patterns take up."""
        kept = 1 - self._removed.square().sum(1, keepdim=True)  # of each, (1 + S^2)^(-1/2)
        return self.spread((self._removed.square() * (1 + kept)).sum(0))

    @cached_property
    def _weights(self) -> Tensor:
        return 1 / self.sigma.flatten()[self.used]

    def _pulls(self, images: Tensor) -> Tensor:
        flat = images.flatten(-2)
        if len(self.used) == flat.shape[-1]:
            return flat * self._weights
        return flat.gather(-1, self.used.expand(*flat.shape[:-1], -1)).mul_(self._weights)

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor, Tensor]:
        assert self.patterns is not None
        pulls = self._pulls(self.patterns).double()
        strengths, axes = torch.linalg.eigh(pulls @ pulls.T)
        return pulls, strengths.clamp(min=0), axes

    @cached_property
    def _removed(self) -> Tensor:
        pulls, strengths, axes = self._spectrum
        strengths, axes = strengths[strengths > _FELT], axes[:, strengths > _FELT]
        return ((axes * ((1 - (1 + strengths).rsqrt()) / strengths).sqrt()).T @ pulls).float()

    def _project(self, pulls: Tensor) -> Tensor:
        if self.patterns is not None:
            rows = pulls.view(-1, pulls.shape[-1])
            rows.addmm_(rows @ self._removed.T, self._removed, alpha=-1)
        return pulls
