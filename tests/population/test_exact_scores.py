"""The paper's networks against the exact score, and their training on it."""

import pytest

import sbi_lens
from sbi_lens.analyses.estimators import estimator_path, load_estimator
from sbi_lens.neural.score_regression import ScoreRegression
from sbi_lens.population.exact_scores import INPUTS, scored_surveys
from sbi_lens.population.features import CONTEXTS
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random


@pytest.fixture(scope="module")
def built_in():
    return load_estimator(estimator_path(None, "catalogues"), "catalogues", CPU)


@pytest.fixture(scope="module")
def miss(built_in):
    """Gives the rms by which a network's errors would move fits of 1000 lenses, in sigma."""
    simulator = sbi_lens.load_config("calibration").simulator("training")
    examples = scored_surveys(simulator, built_in, 8, Random(1, "test"))

    def miss(network):
        loss = ScoreRegression(network, [*CONTEXTS], INPUTS).eval().loss(examples)
        network.requires_grad_(False)
        return float(loss.mean().sqrt())

    return miss


def test_the_built_in_networks_have_nearly_the_exact_score(built_in, miss):
    assert miss(built_in) < 0.3


@pytest.mark.slow
def test_scores_teach_a_network_what_few_mocks_do_not(miss, tmp_path):
    misses = []
    for surveys in (0, 96):
        training = {"n_lenses": 2**15, "epochs": 1, "width": 16, "scored_surveys": surveys}
        config = sbi_lens.load_config("quickstart", training=training)
        path = sbi_lens.train(config, out=tmp_path / str(surveys)).path
        misses.append(miss(sbi_lens.load_estimator(path)))
    assert misses[1] < 0.9 * misses[0]


def test_scores_are_refused_for_another_model(tmp_path):
    config = sbi_lens.load_config("gnfw-estimator", training={"scored_surveys": 1})
    with pytest.raises(sbi_lens.InputError, match="only for the paper's model"):
        sbi_lens.train(config, out=tmp_path / "network")
