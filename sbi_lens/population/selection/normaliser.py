"""The term that a selection adds to the likelihood of N lenses: -N ln Z.

Z is the mean, over parent galaxies and sources, of the cross-section times the finding probability.
Its error counts N times over. So it is summed over draws that move with the hyper-parameters, and
each draw's lensing is expanded about the region that the posterior fills. A larger set of draws,
solved in full at a few points, then corrects the sum's gradient.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sbi_lens.inference.expansion import Expansion
from sbi_lens.population.galaxies import Population
from sbi_lens.population.selection.draws import Draws, Tilt, Typical, dispersions, sobol_normals
from sbi_lens.runtime.columns import Columns, batch_pixels, n_rows, split, take
from sbi_lens.runtime.random import Random

EXPANDED_ROWS = 48
_PLANE_DRAWS, _TILT_ROWS = 512, 4


class _Expanded:
    """Draws whose lensing, or only whose dispersion, is a quadratic in their structure."""

    def __init__(self, draws: Draws, focus: Columns, outputs: tuple[str, ...]) -> None:
        self.draws, galaxies = draws, draws.evaluated(focus)
        self._names = [name for name in outputs if name in galaxies]
        inputs = [x.expand_as(galaxies["chance"]) for x in self._inputs(galaxies)]
        self._expansion = self._names and Expansion(inputs, [galaxies[k] for k in self._names])

    def __call__(self, hyper: Columns) -> Columns:
        galaxies = self.draws.galaxies(hyper)
        found = self._expansion(self._inputs(galaxies)) if self._expansion else []
        return galaxies | dict(zip(self._names, found, strict=True))

    def _inputs(self, galaxies: Columns) -> list[Tensor]:
        mass = self.draws.population.mass
        names = [*mass.quantities, *filter(None, [mass.shape])]
        lensing = [galaxies["distance_ratio"].log()] if "cross_section" in self._names else []
        return [galaxies[name] for name in names] + lensing


@dataclass(frozen=True)
class Normaliser:
    """A function of rows of hyper-parameters. It includes any prior on the parent's dispersions."""

    tilt: Tilt
    n_lenses: int
    lenses: _Expanded
    plane: _Expanded | None
    correction: tuple[Columns, Columns] | None = None  # a centre, and the gradient to add to ln Z

    @classmethod
    def around(
        cls,
        population: Population,
        lenses: Columns,
        focus: Columns,
        count: int,
        random: Random,
    ) -> "Normaliser":
        assert population.selection
        typical, rows = Typical.of(lenses), _spread(focus, EXPANDED_ROWS)
        tilt = Tilt.towards(population, typical, _spread(focus, _TILT_ROWS), random)
        outputs = {"einstein-radius": ("theta_e",), "dispersion": ("sigma_v",), "all": ()}
        draws, plane = tilt.draws(sobol_normals(count, random)), None
        if known := population.selection.dispersion_plane:
            scores = sobol_normals(_PLANE_DRAWS, random)
            parent = Draws(population, typical, scores, torch.ones_like(scores[:, 0]), known.above)
            plane = _Expanded(parent, rows, ("sigma_v",))
        expanded = _Expanded(draws, rows, ("cross_section", *outputs[population.finding]))
        return cls(tilt, n_rows(lenses), expanded, plane)

    def __call__(self, hyper: Columns) -> Tensor:
        return self._plane_prior(hyper) - self.n_lenses * self.log_z(hyper)

    def log_z(self, hyper: Columns) -> Tensor:
        draws = self.lenses.draws
        size = max(batch_pixels(draws.scores.device) // (4 * len(draws)), 1)
        sums = [
            draws.chances(part, self.lenses(part)).sum(1, dtype=torch.float64)
            for part in split(self._placed(hyper), size)
        ]
        found = torch.cat(sums).clamp(min=1e-30).log()
        if self.correction:
            centre, slopes = self.correction
            found = found + sum(v * (hyper[k] - centre[k]) for k, v in slopes.items()).to(found)
        return found

    def corrected(self, focus: Columns, count: int, random: Random) -> "Normaliser":
        """With the gradient that `count` draws give, by least squares over rows of the focus."""
        free = [name for name, values in focus.items() if values.std() > 1e-9]
        rows = _spread(focus, len(free) + 16)
        misses = self._misses(rows, count, random)
        centre = {name: rows[name].mean() for name in free}
        design = torch.stack([rows[name] - centre[name] for name in free], 1).cpu().double()
        scale = design.std(0)
        slopes = np.linalg.lstsq(design / scale, misses - misses.mean())[0] / scale.numpy()
        return replace(self, correction=(centre, dict(zip(free, slopes.tolist(), strict=True))))

    def error(self, hyper: Columns, count: int, random: Random) -> float:
        """How much N ln Z scatters over these rows, about its value from `count` new draws."""
        return self.n_lenses * float(self._misses(hyper, count, random).std())

    def _misses(self, hyper: Columns, count: int, random: Random) -> Tensor:
        exact = self.tilt.draws(sobol_normals(count, random)).total(hyper)
        return (exact.clamp(min=1e-30).log() - self.log_z(hyper)).cpu()

    def _plane_prior(self, hyper: Columns) -> Tensor | float:
        if self.plane is None:
            return 0.0
        draws = self.plane.draws
        population, light = draws.population, draws.light
        assert population.selection and population.selection.dispersion_plane
        known = population.selection.dispersion_plane
        mass = light["log_msps"] - population.model.pivot
        design = torch.stack([torch.ones_like(mass), mass, light["size_excess"]])
        logs = dispersions(self.plane(self._placed(hyper))).clamp(min=1).log10()
        fitted = logs @ torch.linalg.pinv(design)
        found = fitted[:, 0], fitted[:, 1], (logs - fitted @ design).std(1)
        wanted = known.mean, known.slope, known.scatter
        pulls = [(x - mean) / error for x, (mean, error) in zip(found, wanted, strict=True)]
        return -0.5 * torch.stack(pulls).double().square().sum(0)

    def _placed(self, hyper: Columns) -> Columns:
        return {k: v.to(self.lenses.draws.weights)[:, None] for k, v in hyper.items()}


def _spread(rows: Columns, count: int) -> Columns:
    return take(rows, torch.arange(count) * n_rows(rows) // count)
