import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sbi_lens.inference.ensemble import assimilated, balanced_normals
from sbi_lens.neural.mixture import Mixture
from sbi_lens.neural.muon import Muon
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random


@given(st.integers(0, 1000), st.integers(1, 6))
def test_linear_data_move_draws_to_the_exact_posterior(seed, data):
    random = Random(seed, "test")
    design, seen = 3 * random.normal(data, 4), random.normal(data)
    draws = balanced_normals(64, 4, CPU)[0][None]
    moved, chi2 = assimilated(draws, draws @ design.T - seen)
    covariance = torch.linalg.inv(torch.eye(4) + design.T @ design)
    assert moved[0].mean(0) == pytest.approx(covariance @ design.T @ seen, abs=1e-3)
    assert torch.allclose(moved[0].T.cov(correction=0), covariance, atol=1e-3)
    assert chi2.item() == pytest.approx(
        float(seen @ torch.linalg.solve(torch.eye(data) + design @ design.T, seen)), abs=1e-3
    )


def test_a_mixture_has_torchs_density_and_its_draws_have_its_moments():
    random = Random(0, "test")
    factors = (
        0.3 * random.normal(5, 3, 2, 2).triu(1) + random.normal(5, 3, 2).mul(0.2).exp().diag_embed()
    )
    mixture = Mixture(random.normal(5, 3).log_softmax(1), random.normal(5, 3, 2), factors)
    parts = torch.distributions.MultivariateNormal(
        mixture.means, precision_matrix=factors.mT @ factors
    )
    whole = torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(logits=mixture.log_shares), parts
    )
    assert torch.allclose(
        mixture.log_prob(values := random.normal(5, 2)), whole.log_prob(values), atol=1e-4
    )
    draws = mixture.draws(*balanced_normals(4096, 2, CPU)[::-1])
    mean, covariance = mixture.moments()
    assert torch.allclose(draws.mean(1), mean.float(), atol=0.01)
    assert torch.allclose(draws.var(1), covariance.diagonal(0, 1, 2).float(), rtol=0.05)


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_muon_steps_as_torchs_does(shape):
    gradient, ours, theirs = (
        Random(0, "test").normal(*shape),
        torch.zeros(shape),
        torch.zeros(shape),
    )
    reference = torch.optim.Muon([theirs], lr=0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for weights, optimiser in ((ours, Muon([ours])), (theirs, reference)):
        weights.grad, optimiser.param_groups[0]["lr"] = gradient.clone(), 0.1
        optimiser.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
