"""The term that a selection adds to the likelihood of N lenses: -N ln Z.

Z is the mean, over parent galaxies and sources, of the cross-section times the finding probability.
Its error counts N times over. So it is summed over draws that move with the hyper-parameters, and
each draw's lensing is expanded about the region that the posterior fills. A larger set of draws,
solved in full at a few points, then corrects the sum's gradient.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_lens.inference.expansion import FLOOR, Expansion
from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.population.galaxies import Population
from sbi_lens.population.selection.draws import Draws, PairProposal, Typical, dispersions
from sbi_lens.runtime.columns import Columns, batch_pixels, concatenate, n_rows, split, take
from sbi_lens.runtime.random import Random

EXPANDED_ROWS = 48
_PLANE_DRAWS, _PROPOSAL_ROWS, _SPARE_ROWS = 512, 4, 8
_FEWEST_FINE, _MOST_FINE, _TOLERANCE = 2**13, 2**18, 0.17


class _Expanded:
    """Draws whose lensing, or only whose dispersion, is a quadratic in their structure."""

    def __init__(self, draws: Draws, focus: Columns, outputs: tuple[str, ...]) -> None:
        self.draws, galaxies = draws, draws.evaluated(focus)
        self._names = [name for name in outputs if name in galaxies]
        inputs = [x.expand_as(galaxies["chance"]) for x in self._inputs(galaxies)]
        values, loose = [galaxies[k] for k in self._names], bool(draws.population.mass.shape)
        # A ring that outgrows a fibre takes its cross-section steeply to zero, as no logarithm can.
        fibre = draws.population.selection and draws.population.selection.fibre
        self._expansion = values and Expansion(inputs, values, loose, 3.0 if fibre else FLOOR)

    def __call__(self, hyper: Columns) -> Columns:
        galaxies = self.draws.galaxies(hyper)
        found = self._expansion(self._inputs(galaxies)) if self._expansion else []
        return galaxies | dict(zip(self._names, found, strict=True))

    def _inputs(self, galaxies: Columns) -> list[Tensor]:
        mass = self.draws.population.mass
        lensing = [galaxies["distance_ratio"].log()] if "source_limit" in self._names else []
        names = [*mass.quantities, *filter(None, [mass.shape])]  # the shape comes last
        return lensing + [galaxies[name] for name in names]


@dataclass(frozen=True)
class Normaliser:
    """A function of rows of hyper-parameters. It includes any prior on the parent's dispersions."""

    proposal: PairProposal
    n_lenses: int
    lenses: _Expanded
    plane: _Expanded | None
    fine: tuple[Draws, ...] = ()  # the larger set, in two independent halves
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
        if (shape := population.mass.shape) and focus[shape].std() > 1e-5:
            rows = _far_along(focus, shape)
        proposal = PairProposal.towards(population, typical, _spread(focus, _PROPOSAL_ROWS), random)
        outputs = {"einstein-radius": ("theta_e",), "dispersion": ("sigma_v",), "all": ()}
        draws, plane = proposal.sobol(count, random), None
        if known := population.selection.dispersion_plane:
            scores = typical.sobol_normals(_PLANE_DRAWS, random)
            parent = Draws(population, typical, scores, torch.ones_like(scores[:, 0]), known.above)
            plane = _Expanded(parent, rows, ("sigma_v",))
        expanded = _Expanded(draws, rows, ("source_limit", *outputs[population.finding]))
        return cls(proposal, n_rows(lenses), expanded, plane)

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
            found = sum(((v * (hyper[k] - centre[k])).to(found) for k, v in slopes.items()), found)
        return found

    def corrected(self, hyper: Columns, random: Random) -> "Normaliser":
        """With the gradient of as many draws as it takes, by least squares over these rows."""
        free = [name for name, values in hyper.items() if values.std() > 1e-9]
        rows, count = _spread(hyper, len(free) + _SPARE_ROWS), _FEWEST_FINE
        while True:
            halves = [self.proposal.sobol(count, random) for _ in range(2)]
            found = replace(self, fine=tuple(halves), correction=None)
            excess = found._misses(take(rows, slice(_SPARE_ROWS)))[1] / _TOLERANCE
            if excess <= 1 or count == _MOST_FINE:
                break
            count = min(count * 2 ** math.ceil(1.3 * math.log2(excess)), _MOST_FINE)
        misses, centre = found._misses(rows)[0], {name: rows[name].mean() for name in free}
        every, design = (
            torch.stack([x[k] - centre[k] for k in free], 1).cpu().double() for x in (hyper, rows)
        )
        whitening = torch.linalg.cholesky(every.T @ every / len(every)).inverse().T
        slopes = whitening @ _ridge_regression(design @ whitening, misses - misses.mean())
        return replace(found, correction=(centre, dict(zip(free, slopes.tolist(), strict=True))))

    def errors(self, hyper: Columns) -> tuple[float, float]:
        """How much N ln Z scatters over these rows: about the larger set's, and that set's own."""
        misses, own = self._misses(hyper)
        return self.n_lenses * float(misses.std()), own

    def _misses(self, hyper: Columns) -> tuple[Tensor, float]:
        first, second = (draws.total(hyper).clamp(min=1e-30).log() for draws in self.fine)
        own = self.n_lenses * float((first - second).std()) / 2
        return ((first + second) / 2 - self.log_z(hyper)).cpu(), own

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


def normalised(
    likelihood: Hierarchy,
    population: Population,
    lenses: Columns,
    focus: Columns,
    count: int,
    random: Random,
) -> Hierarchy:
    """With a normaliser of `count` draws, if there is a selection."""
    if not population.selection:
        return likelihood
    return replace(likelihood, shared=Normaliser.around(population, lenses, focus, count, random))


def per_lens(likelihood: Hierarchy) -> Callable[[Columns], Tensor]:
    """Each lens's log density, (row, lens), among the lenses that are found."""
    shared = likelihood.shared
    if not isinstance(shared, Normaliser):
        return likelihood.per_item
    return lambda hyper: likelihood.per_item(hyper) - shared.log_z(hyper)[:, None]


def _ridge_regression(design: Tensor, values: Tensor) -> Tensor:
    """With the penalty that best predicts each row from the rest. Rows are few, so where the misses
    are not linear, plain least squares would add more error than it removes."""
    left, sizes, right = torch.linalg.svd(design, full_matrices=False)
    kept = sizes**2 / (sizes**2 + torch.logspace(-3, 4, 15, dtype=sizes.dtype)[:, None])
    weights = kept * (values @ left)
    unexplained = (values - weights @ left.T) / (1 - 1 / len(values) - kept @ left.square().T)
    return (weights[unexplained.square().sum(1).argmin()] / sizes) @ right


def _spread(rows: Columns, count: int) -> Columns:
    return take(rows, torch.arange(count) * n_rows(rows) // count)


def _far_along(rows: Columns, name: str) -> Columns:
    """Some that are spread evenly along one parameter, out to the farthest. The data hold a
    profile's shape so loosely that an error of 0.1% in Z can raise a false peak out there."""
    values = rows[name]
    wanted = torch.linspace(values.min(), values.max(), EXPANDED_ROWS // 2).to(values)
    chosen = (wanted[:, None] - values).abs().argmin(1)
    return concatenate([take(rows, chosen), _spread(rows, EXPANDED_ROWS)])
