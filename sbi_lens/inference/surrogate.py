"""Small networks that learn a log-likelihood from the values that a chain has seen."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import glu, huber_loss
from torch.optim.adamw import adamw
from torch.special import ndtr

from sbi_lens.inference.laplace import Gaussian
from sbi_lens.runtime.devices import torch_threads
from sbi_lens.runtime.random import Random

_MEMBERS, _WIDTH, _BATCH, _RATE = 3, 32, 128, 0.02
_STEPS_A_PARAMETER = 25
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.1}
_ADAM |= {"fused": True, "amsgrad": False, "maximize": False}
_WIDEST = 2.5  # times the spread that its inputs were scaled by
_FAR = 3.0  # sigma of the prior
_UNIT = 3.0  # of log-likelihood, for an output of 1


class Surrogate:
    """Points are rows in the prior's unit-normal space.

    Too low a value would hide a region from the chain, where too high a one only wastes a call and
    is then corrected. So the likelihood is the mean over several networks, led by the highest.
    """

    def __init__(self, start: Gaussian, random: Random) -> None:
        self._far = torch.from_numpy(np.abs(start.mean) > _FAR)
        quantiles, size = self._smooth(start.draw(random, 2000)), len(start.mean)
        self._centre, self._offset = quantiles.mean(0), 0.0
        self._whiten = torch.linalg.cholesky(torch.atleast_2d(quantiles.T.cov())).inverse().T

        def layer(inputs: int, outputs: int, scale: float) -> list[Tensor]:
            drawn = random.normal(_MEMBERS, inputs + 1, outputs).cpu() * scale / math.sqrt(inputs)
            return [part.clone().requires_grad_() for part in (drawn[:, :1], drawn[:, 1:])]

        self._gated = [layer(n, 2 * _WIDTH, 0.6) for n in (size, _WIDTH, _WIDTH)]
        self._quadratic, self._last = layer(size, size, 0.01), layer(_WIDTH, 1, 0.05)

    def suits(self, points: np.ndarray) -> bool:
        """Whether they are about as spread out as it was made for."""
        inputs = self._inputs(points)
        return bool(torch.linalg.eigvalsh(inputs.T @ inputs / len(inputs)).max() < _WIDEST**2)

    @torch.no_grad()
    def __call__(self, points: np.ndarray) -> np.ndarray:
        with torch_threads(1):
            each = self._members(self._inputs(points).expand(_MEMBERS, -1, -1))
            return each.logsumexp(0).double().numpy() + (self._offset - math.log(_MEMBERS))

    @torch.enable_grad()
    def learn(
        self, points: np.ndarray, values: np.ndarray, floors: np.ndarray, random: Random
    ) -> None:
        """Of a value under its floor, it is enough to know that much."""
        known = np.maximum(values, floors)
        self._offset += float(np.median(known - self(points)))
        inputs, wanted = self._inputs(points), torch.from_numpy(known - self._offset).float()
        least = torch.where(torch.from_numpy(values < floors), 0, -torch.inf)
        weights = [part for layer in (*self._gated, self._quadratic, self._last) for part in layer]
        # torch's optimiser classes import its compiler, which takes longer than this learning.
        moments = [[torch.zeros_like(part) for part in weights] for _ in range(2)]
        state: Any = *moments, [], [torch.zeros(()) for _ in weights]
        steps = _STEPS_A_PARAMETER * points.shape[1]
        batches = random.numpy.integers(len(points), size=(steps, _MEMBERS, _BATCH))
        with torch_threads(1):
            for step, rows in enumerate(torch.from_numpy(batches)):
                done = (step + 0.5) / steps
                miss = (self._members(inputs[rows]) - wanted[rows]).maximum(least[rows])
                loss = huber_loss(miss, torch.zeros_like(miss), delta=0.5)
                gradients = list(torch.autograd.grad(loss, weights))
                with torch.no_grad():
                    adamw(weights, gradients, *state, lr=_RATE * min(10 * done, 1 - done), **_ADAM)

    def _members(self, inputs: Tensor) -> Tensor:
        """From (members, points, parameters) to (members, points)."""

        def linear(layer: list[Tensor], features: Tensor) -> Tensor:
            return torch.baddbmm(layer[0], features, layer[1])

        hidden = glu(linear(self._gated[0], inputs))
        for layer in self._gated[1:]:
            hidden = hidden + glu(linear(layer, hidden))
        quadratic = (linear(self._quadratic, inputs) * inputs).sum(-1)
        return torch.add(quadratic / 2, linear(self._last, hidden)[..., 0], alpha=_UNIT)

    def _inputs(self, points: np.ndarray) -> Tensor:
        return ((self._smooth(torch.from_numpy(points)) - self._centre) @ self._whiten).float()

    def _smooth(self, points: Tensor) -> Tensor:
        """A likelihood is smoother in the prior's quantiles, which do not stretch near its edges.
        Far out in a tail they are all alike."""
        return points.where(self._far, ndtr(points))
