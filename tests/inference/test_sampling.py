import numpy as np
import pytest
import torch
from scipy import stats

from sbi_lens.inference.laplace import Gaussian, laplace, upper_tails
from sbi_lens.inference.mcmc import sample
from sbi_lens.inference.priors import LogUniform, Normal, Prior, Uniform, draw
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.runtime.random import Random

PRIOR = Prior(
    {
        "a": Uniform(uniform=(-10, 10)),
        "b": Normal(normal=(0, 30)),
        "c": Uniform(uniform=(0, 5)),
        "d": 2.0,
    }
)


def banana(p):
    """a ~ N(1, 0.5), b ~ N(a^2, 0.3), and c is exponential against its prior's edge."""
    yield -0.5 * ((p["a"] - 1) / 0.5) ** 2 - 0.5 * ((p["b"] - p["a"] ** 2) / 0.3) ** 2
    yield -5 * p["d"] * p["c"]


def run(seed=0, **settings):
    return sample(banana, PRIOR, laplace(banana, PRIOR), Sampling(**settings), Random(seed, "test"))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Uniform(uniform=(1, 3)), stats.uniform(1, 2)),
        (LogUniform(log_uniform=(0.1, 5)), stats.loguniform(0.1, 5)),
        (Normal(normal=(2, 0.5)), stats.norm(2, 0.5)),
    ],
)
def test_distributions_match_scipy(ours, theirs):
    prior, x = Prior({"x": ours}), torch.tensor([-1.0, 1.5, 2.5, 7.0], dtype=torch.float64)
    assert stats.kstest(prior.sample(Random(0, "test"), 5000)["x"], theirs.cdf).pvalue > 0.01
    assert prior.log_prob({"x": x}).tolist() == pytest.approx(theirs.logpdf(x).tolist())
    assert prior.from_normal(prior.to_normal({"x": x[1:3]}))["x"].tolist() == pytest.approx(
        [1.5, 2.5]
    )
    above = draw(ours, Random(0, "test"), 5000, above=2.0)
    assert stats.kstest(above, lambda v: 1 - theirs.sf(v) / theirs.sf(2)).pvalue > 0.01


def test_laplace_finds_a_gaussian():
    prior = Prior({"x": Normal(normal=(0, 1))})

    def gaussian(p):
        yield -0.5 * ((p["x"] + 1) / 0.5) ** 2

    found = laplace(gaussian, prior)
    assert len(upper_tails(gaussian, prior, found, ["x"])) < 2
    assert [found.mean[0], found.covariance[0, 0]] == pytest.approx([-0.8, 0.2], abs=0.02)


def test_sampler_draws_from_a_curved_and_bounded_posterior():
    posterior = run(effective_draws=20_000)
    a, b, c = (posterior.draws[name].ravel() for name in "abc")
    assert posterior.diagnostics["converged"]
    assert min(values["ess"] for values in posterior.summary.values()) >= 20_000
    assert [a.mean(), a.std(), np.std(b - a**2)] == pytest.approx([1, 0.5, 0.3], rel=0.02)
    assert [c.mean(), c.std()] == pytest.approx([0.1, 0.1], rel=0.03)


def test_sampler_says_when_it_has_not_converged():
    diagnostics = run(effective_draws=5000, max_calls=1000).diagnostics
    assert not diagnostics["converged"]
    assert diagnostics["likelihood_calls"] < 1200


def test_the_seed_decides_the_chain():
    first, again, other = (run(seed, effective_draws=100).draws["a"][:, :5] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_the_neck_of_a_funnel_is_sampled_in_few_calls():
    names = [f"x{i}" for i in range(6)]
    prior = Prior({"s": Normal(normal=(0, 1))} | dict.fromkeys(names, Normal(normal=(0, 30))))

    def funnel(p):
        yield sum(-0.5 * (p[name] / p["s"].exp()) ** 2 - p["s"] for name in names)

    start = Gaussian(np.zeros(7), np.diag([1.0, *[30.0**-2] * 6]))
    posterior = sample(funnel, prior, start, Sampling(max_calls=30_000), Random(0, "test"))
    assert posterior.diagnostics["converged"]
    found = posterior.summary["s"]
    assert [found["lower"], found["median"], found["upper"]] == pytest.approx([-1, 0, 1], abs=0.4)


def test_a_funnel_far_from_the_mode_gets_its_share():
    names = [f"x{i}" for i in range(6)]
    prior = Prior({"s": Uniform(uniform=(0.02, 1))} | dict.fromkeys(names, Normal(normal=(0, 50))))

    def funnel(p):
        """s has a peak and a low plateau, and sets the width of the other six."""
        yield torch.log(0.04 + torch.exp(-0.5 * (p["s"] / 0.1) ** 2))
        width = 0.3 + p["s"]
        yield sum(-0.5 * (p[name] / width) ** 2 - width.log() for name in names)

    mode = laplace(funnel, prior)
    tails = upper_tails(funnel, prior, mode, ["s"])
    assert len(tails) >= 2
    posterior = sample(
        funnel, prior, mode, Sampling(effective_draws=2000), Random(0, "test"), tails
    )
    total = 0.04 * 0.98 + 0.1 * np.sqrt(2 * np.pi) * stats.norm.sf(0.2)
    assert np.mean(posterior.draws["s"] > 0.5) == pytest.approx(0.04 * 0.5 / total, abs=0.025)
