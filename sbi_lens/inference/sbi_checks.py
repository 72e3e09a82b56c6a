"""sbi's own tests of calibration, on posteriors that have been drawn from already."""

import warnings
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

FEWEST_SURVEYS = 30  # for a classifier to learn anything


class _Drawn:
    """Stands for a posterior. Its x is a survey's number."""

    def __init__(self, draws: Tensor) -> None:
        self._draws = draws

    def sample_batched(self, sample_shape: tuple[int], x: Tensor, **_: Any) -> Tensor:
        return self._draws[: sample_shape[0], x[:, 0].long()]


def sbi_checks(
    truths: dict[str, np.ndarray], draws: dict[str, np.ndarray], seed: int
) -> dict[str, Any]:
    """From true values (survey,), and draws (survey, draw).

    SBC tests each parameter's ranks (Talts et al. 2018), and TARP all jointly (Lemos et al. 2023).
    C2ST is a classifier's accuracy in telling some surveys' true values from the others' draws.
    """
    from sbi.diagnostics import check_tarp, run_sbc, run_tarp
    from sbi.diagnostics.sbc import check_uniformity_frequentist
    from sbi.utils.metrics import c2st

    true = torch.tensor(np.stack([truths[name] for name in draws], -1))
    drawn = torch.tensor(np.stack(list(draws.values()), -1)).transpose(0, 1)
    true, drawn = (((x - drawn.mean((0, 1))) / drawn.std((0, 1))).float() for x in (true, drawn))
    given = true, torch.arange(len(true))[:, None].float(), cast(Any, _Drawn(drawn))
    half = len(true) // 2  # a survey's own draw is so near its truth as to mislead a classifier
    options: dict[str, Any] = {"num_posterior_samples": len(drawn), "show_progress_bar": False}
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        ranks = run_sbc(*given, **options)[0]
        uniform = check_uniformity_frequentist(ranks, len(drawn))
        area, tarp = check_tarp(*run_tarp(*given, **options), num_tarp_samples=len(true))
        accuracy = c2st(true[:half], drawn[len(drawn) // 2, half : 2 * half])
    return {
        "sbc_p": dict(zip(draws, uniform.tolist(), strict=True)),
        "tarp_p": float(tarp),
        "tarp_area": float(area),
        "c2st": float(accuracy),
    }
