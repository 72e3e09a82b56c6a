"""The fit of any lenses, with any mass model and any selection."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sbi_lens.inference.bias import moved
from sbi_lens.inference.hierarchy import NO_WEIGHT, Hierarchy
from sbi_lens.inference.posterior import Posterior
from sbi_lens.population.checks import Check
from sbi_lens.population.fitter import (
    LEFT_OUT,
    OUTLIER,
    Found,
    LensSample,
    PopulationFit,
    PopulationFitter,
    rows_where,
)
from sbi_lens.population.individual import MAX_TENSION
from sbi_lens.population.measurements import light_at, measurements, with_rules
from sbi_lens.population.model import HyperPrior, Model
from sbi_lens.population.selection import comparison
from sbi_lens.population.selection.draws import Typical
from sbi_lens.population.selection.normaliser import per_lens
from sbi_lens.population.slips import decimal_slips
from sbi_lens.population.surveys.bias import many_pairs, mean_gradient
from sbi_lens.population.surveys.checks import SURVEYS, predictive_checks
from sbi_lens.population.weighted.fit import WeightedFit, fit_weighted, mode_of
from sbi_lens.population.weighted.lens_posteriors import lens_posteriors
from sbi_lens.population.weighted.nodes import LensNodes
from sbi_lens.population.weighted.placing import adapt, mock_likelihood
from sbi_lens.runtime.columns import Columns, n_rows, take
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.random import Random

_LENS_DRAWS, _MOST_NODES, _COPIES = 24, 2**18, 10


class WeightedFitter(PopulationFitter):
    def lenses(self, catalogue: Columns) -> Columns:
        return with_rules(measurements(catalogue, self.model, self.lensing), self.model)

    def checks(self, fit: PopulationFit, random: Random) -> dict[str, Check]:
        draws = self._draws(fit.posterior, SURVEYS)
        return predictive_checks(self.population, fit.fitted, draws, random)

    def comparison(self, fit: PopulationFit, random: Random) -> dict[str, Any]:
        if not self.population.selection:
            return {}
        draws = self._draws(fit.posterior, comparison.ROWS)
        return comparison.parent_and_lenses(self.population, Typical.of(fit.fitted), draws, random)

    def _unfit(self, sample: LensSample, random: Random) -> None:
        used, lenses = sample.used, sample.kept
        rows = rows_where(lenses["radius"].isfinite())
        # Tenfold slips show in any model, so the paper's looks for them.
        model = Model(h0=self.model.h0, omega_m=self.model.omega_m)
        rings = _as_rings(take(lenses, rows), model)
        slips = decimal_slips(rings, model, HyperPrior().for_model("extended"), random)
        found = {int(rows[index]): f"{OUTLIER}: {how}" for index, how in slips.items()}
        for why, outside in self._outside_parent(lenses).items():
            found = dict.fromkeys(rows_where(outside).tolist(), f"{LEFT_OUT}: {why}") | found
        sample.reasons.update({used[index]: status for index, status in found.items()})

    def _outside_parent(self, lenses: Columns) -> Columns:
        if not (parent := self.population.parent):
            return {}
        z = lenses["z_lens"].clamp(*parent.z_range)
        apart = (lenses["z_lens"] - z).abs() > 1e-3 + 4 * lenses["z_lens_err"]
        light = light_at(self.population, lenses, z)["light_chi2"]
        return {
            "its redshift is outside the parent's {:.3g} to {:.3g}".format(*parent.z_range): apart,
            "the selection rests on a dispersion, and it has none": (
                lenses["sigma_v"].isnan() & (self.population.finding == "dispersion")
            ),
            "its stellar mass and size are unlike any in the parent": (
                (light > MAX_TENSION**2) & (lenses["z_lens_err"] < 0.02 * z)
            ),
        }

    def _possible(self, random: Random) -> Callable[[Columns], tuple[LensNodes, dict[int, str]]]:
        """For `LensSample.screened`. Any ring has a solution, but not any two images."""

        def screen(lenses: Columns) -> tuple[LensNodes, dict[int, str]]:
            nodes = LensNodes.of(self.population, lenses, self.lensing)
            rows = rows_where(lenses["asymmetry"] > 0)
            focus = self.prior.from_normal(torch.zeros(1, len(self.prior.free)).double())
            for count in (4, 32, 1024):
                laid = nodes[rows].lay(count, focus, random)
                best = [rows[:0], *(part["log_weight"].amax(1) for _, part in laid)]
                rows = rows[torch.cat(best) <= NO_WEIGHT]
            why = "no mass in the model gives a detectable second image at these positions"
            return nodes, dict.fromkeys(rows.tolist(), why)

        return screen

    def _fit(self, sample: LensSample, random: Random) -> Found:
        nodes = sample.screened(self._possible(random))
        log("Finding the mode")
        fit = fit_weighted(
            nodes, self.prior, mode_of(nodes, self.prior, random), self.sampling, random
        )
        if self.lensing == "half-separation" and many_pairs(nodes.lenses):
            fit = replace(fit, posterior=self._unbiased(fit, nodes.lenses, random))
        log("Finding each lens's posterior")
        draws = self._draws(fit.posterior, _LENS_DRAWS)
        count = 128 if n_rows(nodes.lenses) * 512 > _MOST_NODES else 512
        found = lens_posteriors(nodes, draws, count, random)
        # A lens that its nodes have lost would seem far from everything.
        if len(rows := rows_where(found["tension"] > MAX_TENSION - 1)):
            self._look_again(found, nodes[rows], rows, draws, random)
        return Found(fit.posterior, found, per_lens(fit.likelihood))

    def _unbiased(self, fit: WeightedFit, lenses: Columns, random: Random) -> Posterior:
        """As `unknown_selection.unbiased`."""
        log("Measuring the selection's bias")
        prior, n = self.prior, n_rows(lenses)
        centre = prior.to_normal(fit.posterior.thinned(256)).mean(0)
        focus = prior.from_normal(torch.stack([centre, centre + 0.02]))

        def likelihood_of(mocks: Columns) -> Hierarchy:
            nodes = LensNodes.of(self.population, mocks, self.lensing)
            return mock_likelihood(nodes, focus, random)

        parts = fit.likelihood.shared, self.population, lenses, prior, centre.numpy()
        gradient = mean_gradient(likelihood_of, *parts, _COPIES * n, random)
        return moved(fit.posterior, prior, _COPIES, n * gradient)

    def _look_again(
        self, found: Columns, nodes: LensNodes, rows: Tensor, draws: Columns, random: Random
    ) -> None:
        """Puts the posteriors of these rows, from many nodes, into `found`."""
        for _ in range(2):
            adapt(nodes, draws, random, 512)
        for name, values in lens_posteriors(nodes, draws, 1024, random).items():
            if name in found:
                found[name][rows] = values


def _as_rings(lenses: Columns, model: Model) -> Columns:
    """As `lenses.physical`, with a usual redshift for a source that has none."""
    z_lens = lenses["z_lens"]
    known = lenses["z_source"] > z_lens
    z_source = lenses["z_source"].where(known, 2 * z_lens + 0.7)
    kpc, sigma_crit = model.cosmology.lensing_scales(z_lens, z_source)
    absent = dict.fromkeys(("half_separation", "asymmetry", "ratio", "ratio_err"), kpc * torch.nan)
    return absent | {
        "guessed": ~known,
        "sigma_crit": sigma_crit,
        "log_reff": torch.log10(kpc * lenses["r_eff"]),
        "log_mstar": lenses["log_mstar"],
        "log_mstar_err": lenses["log_mstar_err"].clamp(min=0.05),
        "ring": kpc * lenses["radius"],
    }
