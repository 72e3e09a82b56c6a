"""Rows tabulated on a regular grid, and looked up in batches."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


@dataclass(frozen=True)
class Axis:
    """Evenly spaced values."""

    low: float
    high: float
    size: int

    @property
    def step(self) -> float:
        return (self.high - self.low) / (self.size - 1)

    def values(self) -> Tensor:
        return torch.linspace(self.low, self.high, self.size, dtype=torch.float64)

    def locate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The cell that holds each x, and how far along it x lies: beyond [0, 1] off the axis."""
        position = (x - self.low) / self.step
        cell = position.detach().nan_to_num(0.0).clamp(0, self.size - 2).floor()
        return cell.long(), position - cell


class Table:
    """Multilinear interpolation of rows. Points off the table give NaN, not an extrapolation."""

    def __init__(self, rows: Tensor, *axes: Axis, device: torch.device) -> None:
        self._axes = axes
        self._row_shape = rows.shape[len(axes) :]
        self._rows = rows.reshape(-1, self._row_shape.numel()).to(device, torch.float32)

    def __call__(self, *coordinates: Tensor) -> Tensor:
        corners = [torch.zeros_like(coordinates[0], dtype=torch.long)]
        weights = [torch.ones_like(coordinates[0], dtype=torch.float32)]
        for axis, x in zip(self._axes, coordinates, strict=True):
            cell, along = axis.locate(x)
            along = along.float().where((along - 0.5).abs() < 0.501, torch.nan)
            corners = [corner * axis.size + cell + side for corner in corners for side in (0, 1)]
            weights = [weight * share for weight in weights for share in (1 - along, along)]
        rows = embedding_bag(
            torch.stack(corners, -1),
            self._rows,
            per_sample_weights=torch.stack(weights, -1),
            mode="sum",
        )
        return rows.view(-1, *self._row_shape)
