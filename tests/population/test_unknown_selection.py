import numpy as np
import pytest
import torch

import sbi_lens
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import uniform
from sbi_lens.population import unknown_selection
from sbi_lens.population.exact import CoarseLikelihood
from sbi_lens.population.exact_fit import find_mode
from sbi_lens.population.lenses import physical
from sbi_lens.population.model import Model
from sbi_lens.population.nodes import Nodes
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows


def survey_with(limit, n):
    simulator = sbi_lens.load_config("quickstart", model={"min_magnification": limit}).simulator(
        "survey"
    )
    return physical(simulate_rows(simulator, 1, 0, n), Model()), dict(simulator.hyper)


@pytest.mark.parametrize("limit", [0.5, 1.0, 4.0])
def test_the_asymmetries_give_the_selections_limit(limit):
    lenses, truth = survey_with(limit, 8000)
    hyper = {name: torch.tensor([value]) for name, value in truth.items()}
    found = unknown_selection.likely_limit(lenses, Model(), hyper, Random(0, "test"))
    assert found == pytest.approx(limit, rel=0.1)


def test_a_posterior_is_moved_against_the_likelihoods_mean_error(monkeypatch):
    """Here the likelihood is made wrong by mocks with heavier haloes than it is told of."""
    lenses, truth = survey_with(1.0, 300)
    mocks = unknown_selection._mocks
    monkeypatch.setattr(unknown_selection, "FEW_LENSES", 0)
    monkeypatch.setattr(
        unknown_selection,
        "_mocks",
        lambda lenses, model, hyper, *rest: mocks(
            lenses, model, hyper | {"mu_dm": hyper["mu_dm"] + 0.02}, *rest
        ),
    )
    config = sbi_lens.Config(prior=truth | {"mu_dm": uniform(10.9, 11.2)})
    prior, model = config.prior.for_model("extended"), Model(min_magnification=1.0)
    mode = find_mode(
        CoarseLikelihood(Nodes(lenses, model, "half-separation")), prior, Random(0, "mode")
    )[1]
    draws = prior.from_normal(mode.draw(Random(0, "draws"), 4000))["mu_dm"].view(4, -1).numpy()
    sigma = draws.std()
    moved = unknown_selection.unbiased(
        Posterior({"mu_dm": draws}), lenses, model, prior, Random(0, "test")
    )
    assert moved.summary["mu_dm"]["median"] == pytest.approx(np.median(draws) - 0.02, abs=0.006)
    assert moved.sigma("mu_dm") / sigma == pytest.approx(1.05, abs=0.03)
