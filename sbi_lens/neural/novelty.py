"""Whether an observation is like the mocks that a network learnt from."""

import torch
from torch import Tensor, nn

_COMPONENTS, _KEPT, _NEIGHBOUR = 24, 1024, 3
_MARGIN = 1.3  # of the remotest mock's distance
_ABSENT = 1e6  # where a row that only fills the table lies


class Novelty(nn.Module):
    """An observation's distance to its third nearest mock, beside the mocks' own distances.

    Distances are taken in whitened principal components, with the log of what those leave as one
    more. A quarter of the mocks set the components, so that the rest lie in them as new data would.
    """

    centre: Tensor
    axes: Tensor
    scale: Tensor
    mocks: Tensor
    distances: Tensor

    def __init__(self, examples: Tensor) -> None:
        """`examples` are (mock, feature), each feature of about unit size."""
        super().__init__()
        size = min(examples.shape[1], _COMPONENTS)
        first, rest = examples[::4], examples[torch.arange(len(examples)) % 4 > 0][:_KEPT]
        self.register_buffer("centre", first.mean(0))
        axes = torch.linalg.svd(first - self.centre, full_matrices=False).Vh[:size].T
        self.register_buffer("axes", nn.functional.pad(axes, (0, size - axes.shape[1])))
        self.register_buffer("scale", torch.ones(size + 1))
        self.scale = 1 / self._place(rest).std(0).clamp(min=1e-3)
        places = self._place(rest)
        own = torch.cdist(places, places).kthvalue(_NEIGHBOUR + 1).values
        spare = _KEPT - len(rest)
        self.register_buffer("mocks", nn.functional.pad(places, (0, 0, 0, spare), value=_ABSENT))
        self.register_buffer("distances", nn.functional.pad(own, (0, spare), value=torch.nan))

    def forward(self, features: Tensor) -> Tensor:
        """For each row, its distance over that at which it counts as unlike the mocks."""
        apart = torch.cdist(
            self._place(features), self.mocks, compute_mode="donot_use_mm_for_euclid_dist"
        )
        limit = _MARGIN * self.distances.nan_to_num(0.0).max()
        return apart.kthvalue(_NEIGHBOUR).values / limit.clamp(min=1e-6)

    def _place(self, features: Tensor) -> Tensor:
        offsets = features - self.centre
        along = offsets @ self.axes
        left = (offsets - along @ self.axes.T).square().mean(1, keepdim=True)
        return torch.cat([along, torch.log1p(left / 1e-4)], 1) * self.scale
