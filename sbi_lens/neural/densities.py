"""The two kinds of sbi density that a user's simulator can have."""

import torch
import zuko
from sbi.neural_nets.estimators.base import ConditionalDensityEstimator
from sbi.neural_nets.estimators.zuko_flow import ZukoFlow
from torch import nn

from sbi_lens.neural.layers import mixture_head, residual_blocks
from sbi_lens.neural.mixture import MixtureDensity
from sbi_lens.neural.training_settings import Architecture, Density

_SPLINES, _BINS = 4, 8


def density(kind: Density, size: int, architecture: Architecture) -> ConditionalDensityEstimator:
    """Of `size` values, given `architecture.width` features."""
    width, shapes = architecture.width, (torch.Size([size]), torch.Size([architecture.width]))
    if kind == "mixture":
        mixture = mixture_head(size, width, architecture.depth, architecture.components)
        return MixtureDensity(mixture, *shapes)
    hidden, context = [max(width // 2, 16)] * 2, max(width // 2, 16)
    options = {"hidden_features": hidden, "activation": nn.SiLU}
    splines = zuko.flows.NSF(size, context, _BINS, transforms=_SPLINES, **options)
    # A spline's bins are only so narrow. A shift and a scale first find a posterior of any width.
    affine = zuko.flows.MaskedAutoregressiveTransform(size, context, **options)
    flow = zuko.flows.Flow([affine, *splines.transform.transforms], splines.base)
    for transform in flow.transform.transforms:  # so that it starts as the prior
        for weights in transform.hyper[-1].parameters():
            nn.init.zeros_(weights)
    embedding = nn.Sequential(residual_blocks(width, architecture.depth), nn.Linear(width, context))
    return ZukoFlow(flow, embedding, *shapes)
