"""Cheap copies of many costly functions, each near the points at which it has been tried."""

import torch
from torch import Tensor

FLOOR, _RIDGE, _HEADROOM = 0.02, 1e-4, 1.0
_FARTHEST = 2.5  # standard deviations of the points tried, past which a quartic is not followed


class Expansion:
    """For each item and each output y >= 0, ln(y + floor) as a quadratic in the item's inputs.

    The floor, a share of the largest y tried, serves outputs that fall to zero. If the last
    input is `loose`, and so goes far, there are also its fourth power and its square times each.
    """

    def __init__(
        self, inputs: list[Tensor], outputs: list[Tensor], loose: bool = False, floor: float = FLOOR
    ) -> None:
        """Each is (point, item), and the quadratics are fitted to those by least squares."""
        self._varying = [i for i, x in enumerate(inputs) if x.std(0).max() > 1e-5]
        self._loose = loose and len(inputs) - 1 in self._varying
        self._centres = [x.mean(0) for x in inputs]
        self._scales = [1 / x.std(0).clamp(min=1e-3) for x in inputs]
        x, values = self._standard(inputs), torch.stack(outputs, -1).transpose(0, 1)
        ones = torch.ones_like(outputs[0])
        terms = [ones, *(a * b for i, a in enumerate(x) for b in (ones, *x[: i + 1]))]
        if self._loose:
            terms += [x[-1] ** 2 * b for b in (x[-1] ** 2, *x)]
        design = torch.stack(terms, -1).transpose(0, 1).double()
        floors = floor * values.amax(1, keepdim=True) + 1e-12
        logs = torch.log(values + floors).double()
        ridge = _RIDGE * (torch.arange(len(terms), device=logs.device) > 0).diag()
        fitted = torch.linalg.solve(design.mT @ design + ridge, design.mT @ logs).float()
        self._outputs = [
            (list(terms.T.contiguous()), floor[:, 0].contiguous(), most.float() + _HEADROOM)
            for terms, floor, most in zip(
                fitted.unbind(2), floors.unbind(2), logs.amax(1).unbind(1), strict=True
            )
        ]

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        x, found = self._standard(inputs), []
        for terms, floor, most in self._outputs:
            coefficients = iter(terms)
            total = next(coefficients)
            for i, a in enumerate(x):
                slope = next(coefficients)
                for b in x[: i + 1]:
                    slope = slope.addcmul(next(coefficients), b)
                total = total.addcmul(slope, a)
            if self._loose:
                square = x[-1].square()
                slope = next(coefficients) * square.clamp(max=_FARTHEST**2)
                for b in x:
                    slope = slope.addcmul(next(coefficients), b)
                total = total.addcmul(slope, square)
            found.append((total.minimum(most).exp() - floor).clamp(min=0))
        return found

    def _standard(self, inputs: list[Tensor]) -> list[Tensor]:
        return [(inputs[i] - self._centres[i]) * self._scales[i] for i in self._varying]
