"""The density of measurements that are linear in a few Gaussian unknowns."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Kalman:
    """Measurements y = m + G u + noise are taken one at a time, each given those before it.

    With u of mean a and covariance P, and noise of variance N, a measurement has the variance
    S = G P G^T + N and the miss e = y - m - G a. It moves a by P G^T e / S, and takes
    P G^T G P / S from P (Kalman 1960).

    Every entry is a tensor, and all broadcast. Each stays as small as its inputs allow, so what
    does not depend on a node is computed once for all nodes.
    """

    def __init__(self, variances: Sequence[Tensor]) -> None:
        """The unknowns start independent, with a mean of zero."""
        self.mean = dict[int, Tensor]()  # an absent entry is zero, here and in the covariance
        self.covariance = {(i, i): variance for i, variance in enumerate(variances)}
        self.chi2 = self.log_determinant = variances[0].new_zeros(())

    def observe(
        self, miss: Tensor, noise: Tensor | float, slopes: Sequence[Tensor], last: bool = False
    ) -> None:
        """`miss` is y - m, and `slopes` a row of G without any zeros at its end.

        After the `last` measurement the unknowns are not updated.
        """
        links: dict[int, Tensor] = {}
        for (i, j), value in self.covariance.items():
            if j < len(slopes):
                links[i] = links[i].addcmul(value, slopes[j]) if i in links else value * slopes[j]
        variance = noise
        for i, slope in enumerate(slopes):
            variance = variance + links[i] * slope
            miss = miss.addcmul(self.mean[i], slope, value=-1) if i in self.mean else miss
        assert isinstance(variance, Tensor)
        scaled = miss / variance
        self.chi2 = torch.addcmul(self.chi2, miss, scaled)
        self.log_determinant = self.log_determinant + variance.log()
        for i, link in () if last else links.items():
            self.mean[i] = self.mean[i].addcmul(link, scaled) if i in self.mean else link * scaled
            for j in (j for j in links if j <= i):
                entry = self.covariance.get((i, j), 0) - link / variance * links[j]
                self.covariance[i, j] = self.covariance[j, i] = entry

    def added_to(self, total: Tensor) -> Tensor:
        """With the log density of all measurements, but for a factor of 1 / sqrt(2 pi) each."""
        return total.sub(self.log_determinant, alpha=0.5).sub(self.chi2, alpha=0.5)
