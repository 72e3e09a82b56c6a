"""Pieces of networks that several estimators share."""

import torch
from torch import Tensor, nn

from sbi_lens.neural.mixture import MixtureNetwork


class ImageEmbedding(nn.Module):
    """Nothing is pooled away, since most of what an image says is in where things are."""

    softening: Tensor

    def __init__(self, examples: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("softening", examples.abs().flatten(1).quantile(0.1, 1).median())
        unit, layers = max(width // 12, 4), list[nn.Module]()
        for inputs, outputs, size, stride in (
            (2, unit, 6, 4),
            (unit, 2 * unit, 3, 2),
            (2 * unit, 2 * unit, 3, 1),
            (2 * unit, 3 * unit, 3, 2),
        ):
            convolution = nn.Conv2d(inputs, outputs, size, stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.SiLU()]
        self.layers = nn.Sequential(*layers, nn.Flatten())
        features = self.layers(torch.zeros(2, 2, *examples.shape[1:])).shape[1]
        self.layers.append(nn.Linear(features, width))

    def forward(self, pixels: Tensor) -> Tensor:
        ratio = pixels.abs() / self.softening
        scaled = torch.log(ratio + torch.sqrt(ratio * ratio + 1)).copysign(pixels)  # a quick asinh
        # Faint detail hides beside smooth light, and a sharpened copy lets it be learnt.
        detail = scaled - _smoothing(scaled, 1) @ (scaled @ _smoothing(scaled, 2).T)
        planes = torch.stack([scaled / 2 - 1, 4 * detail], -1).permute(0, 3, 1, 2)
        with torch.autocast("cuda", torch.bfloat16, enabled=pixels.is_cuda):
            return self.layers(planes).float()


def _smoothing(images: Tensor, axis: int) -> Tensor:
    places = torch.arange(images.shape[axis], device=images.device)
    weights = (4.0 - (places[:, None] - places).abs()).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def residual_blocks(width: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(*(_Residual(width) for _ in range(blocks)), nn.LayerNorm(width))


def mixture_head(size: int, width: int, blocks: int, components: int) -> MixtureNetwork:
    """Gaussians over `size` parameters, from `width` features through residual blocks."""
    hidden = residual_blocks(width, blocks)
    return MixtureNetwork(size, width, width, components, hidden, custom_initialization=True)
