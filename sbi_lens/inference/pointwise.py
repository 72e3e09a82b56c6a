"""Each item's log-likelihood over the posterior, by which ArviZ compares models."""

from collections.abc import Callable

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from sbi_lens.inference.posterior import Pointwise, Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.runtime.columns import Columns, split, take

_FEWEST_DRAWS, _MOST_DRAWS = 4, 32  # of a chain
_USUAL_VALUES, _NEARLY_LINEAR = 2**19, 5000


def pointwise(
    posterior: Posterior, prior: Prior, per_item: Callable[[Columns], Tensor], rows: np.ndarray
) -> Pointwise:
    """With very many items, each one's is taken as linear over the narrow posterior."""
    chains, length = next(iter(posterior.draws.values())).shape
    count = int(np.clip(_USUAL_VALUES // (chains * len(rows)), _FEWEST_DRAWS, _MOST_DRAWS))
    places = np.unique(np.linspace(0, length - 1, count).astype(int))
    draws = {name: torch.from_numpy(v[:, places].ravel()) for name, v in posterior.draws.items()}
    hyper = prior.complete(draws)
    if len(rows) <= _NEARLY_LINEAR:
        values = torch.cat([per_item(part).cpu().float() for part in split(hyper, 64)])
    else:
        design = torch.stack(list(draws.values()), 1)
        design = torch.column_stack([design[:, 0] ** 0, (design - design.mean(0)) / design.std(0)])
        # The draws that span the rest best, by pivoting.
        some = scipy.linalg.qr(design.T, pivoting=True)[2][: design.shape[1]].tolist()
        known = per_item(take(hyper, torch.tensor(some))).cpu().float()
        values = (design @ design[some].inverse()).float() @ known
    return Pointwise(places, rows, values.view(chains, len(places), -1).numpy())
