"""Flows, likelihoods and sbi's own objects for a user's simulator, against closed forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from sbi.inference.posteriors import DirectPosterior, MCMCPosterior
from scipy import stats

import sbi_lens
from sbi_lens import CustomConfig, InputError
from sbi_lens.neural.simulator_estimator import UnlikeMocksWarning, UntestedWarning

pytestmark = pytest.mark.filterwarnings("ignore:This network has passed no")


def counted(true, rng):
    n = len(true["rate"])
    return {"counts": rng.poisson(true["rate"]), "size": rng.normal(abs(true["offset"]), 0.03, n)}


def measured(true, rng):
    error = rng.uniform(0.1, 0.5, len(true["mean"]))
    return {"x": rng.normal(true["mean"], np.hypot(true["scatter"], error)), "x_err": error}


def config(function, prior, **training):
    simulator = {"function": function, "batched": True}
    return CustomConfig(
        simulator=simulator, prior=prior, training=training, sampling={"effective_draws": 300}
    )


COUNTS = config(
    counted,
    {"rate": {"log_uniform": (0.1, 1e7)}, "offset": {"uniform": (-1, 1)}},
    n_lenses=20_000,
    epochs=4,
    width=64,
)
SPREAD = config(
    measured,
    {"mean": {"uniform": (-1, 1)}, "scatter": {"uniform": (0.1, 1)}},
    n_lenses=10_000,
    epochs=3,
    width=32,
    target="likelihood",
    given=["x_err"],
)


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    return sbi_lens.train(COUNTS, out=tmp_path_factory.mktemp("counts") / "network").path


@pytest.fixture(scope="module")
def likelihood(tmp_path_factory):
    return sbi_lens.train(SPREAD, out=tmp_path_factory.mktemp("spread") / "network").path


def test_a_flow_finds_a_rate_among_eight_decades_and_both_signs_of_an_offset(counts):
    network = sbi_lens.load_estimator(counts)
    few, many = network.posterior({"counts": [20, 4000], "size": [0.5, 0.5]})
    expected = stats.gamma(20).ppf([0.16, 0.84])
    assert [few.summary["rate"][k] for k in ("lower", "upper")] == pytest.approx(expected, rel=0.08)
    assert many.summary["rate"]["median"] == pytest.approx(4000, rel=0.05)
    offsets = few.draws["offset"]
    assert np.mean(offsets > 0) == pytest.approx(0.5, abs=0.1)
    assert np.mean(abs(abs(offsets) - 0.5) < 0.1) > 0.9


def test_an_observation_unlike_the_mocks_is_named(counts):
    rows = [{"counts": 20, "size": 0.5}, {"counts": 20, "size": 4.0}]
    with pytest.warns(UnlikeMocksWarning, match="Observations 1 are"):
        found = sbi_lens.load_estimator(counts).posterior(rows)
    assert [posterior.diagnostics["like_mocks"] for posterior in found] == [True, False]


def test_sbis_posterior_takes_the_priors_order_and_has_unit_mass(counts):
    posterior = sbi_lens.load_estimator(counts).to_sbi({"counts": 20, "size": 0.5})
    assert isinstance(posterior, DirectPosterior)
    assert posterior.sample((500,), show_progress_bars=False)[
        :, 0
    ].median().item() == pytest.approx(20, rel=0.08)
    grid = torch.cartesian_prod(torch.arange(0.25, 70, 0.5), torch.arange(-0.995, 1, 0.01))
    assert posterior.log_prob(grid).exp().sum() * 0.005 == pytest.approx(1, abs=0.03)


def test_a_calibration_has_sbis_tests_and_is_kept_in_the_network(counts, tmp_path):
    (own := tmp_path / "network").write_bytes(counts.read_bytes())
    with pytest.warns(UntestedWarning):
        sbi_lens.load_estimator(own).posterior({"counts": 20, "size": 0.5})
    found = sbi_lens.calibrate(
        COUNTS, out=tmp_path / "test", estimator=own, surveys=60, workers=0
    ).summary
    assert min(found["sbi"]["sbc_p"].values()) > 0.001
    assert found["sbi"]["c2st"] == pytest.approx(0.5, abs=0.17)
    assert sbi_lens.load_estimator(own).provenance["calibration"]["passed"] == found["passed"]


def test_a_likelihood_of_one_object_fits_a_population_as_the_exact_one_does(likelihood, tmp_path):
    n, rng = 3000, np.random.default_rng(1)
    table = pd.DataFrame(measured({"mean": np.full(n, 0.3), "scatter": 0.4}, rng))
    means, scatters = np.meshgrid(np.linspace(0.25, 0.35, 41), np.linspace(0.35, 0.45, 41))
    widths = np.hypot(scatters[..., None], table["x_err"].to_numpy())
    logs = stats.norm.logpdf(table["x"], means[..., None], widths).sum(-1)
    table.loc[n] = [40.0, 0.2]
    fit = sbi_lens.fit_population(table, out=tmp_path, config=SPREAD, estimator=likelihood)
    for name, grid in (("mean", means), ("scatter", scatters)):
        mean = np.average(grid, weights=(weights := np.exp(logs - logs.max())))
        sigma = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
        assert fit.parameters[name]["median"] == pytest.approx(mean, abs=1.2 * sigma)
        assert fit.posterior.sigma(name) == pytest.approx(sigma, rel=0.3)
    assert fit.lenses["status"].iloc[-1].startswith("outlier")
    assert any("is untested" in warning for warning in fit.warnings)
    assert sbi_lens.load_result(tmp_path).parameters == fit.parameters


def test_a_likelihood_gives_sbis_sampler(likelihood):
    assert isinstance(
        sbi_lens.load_estimator(likelihood).to_sbi({"x": 0.1, "x_err": 0.2}), MCMCPosterior
    )


def test_a_posterior_network_is_refused_for_a_population(counts, tmp_path):
    with pytest.raises(InputError, match='target = "likelihood"'):
        sbi_lens.fit_population(
            pd.DataFrame({"counts": [3], "size": [0.1]}),
            out=tmp_path,
            config=COUNTS,
            estimator=counts,
        )
