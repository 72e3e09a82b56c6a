import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sbi_lens.engine.estimator import Estimator
from sbi_lens.engine.priors import normal_log_prob
from sbi_lens.engine.random import Random
from sbi_lens.engine.training import train_estimator
from sbi_lens.engine.training_settings import Architecture, Schedule
from sbi_lens.errors import InputError


def examples(seed, n=20_000):
    x, noise = Random(seed, "test").normal(2, n)
    return {"x": 100 + 5 * x, "y": x.sin() + 0.3 * noise}


@pytest.fixture(scope="module")
def estimator():
    shape, schedule = Architecture(width=16, components=2), Schedule(epochs=8, batch_size=256)
    return train_estimator(
        {"y": ["x"]},
        shape,
        schedule,
        examples(99),
        lambda i: [examples(i)],
        20_000,
        Random(0, "test"),
    )


@pytest.mark.parametrize("noise", [0.0, 0.4])
def test_it_learns_a_known_density_and_adds_noise_to_it(estimator, noise):
    columns = examples(50) | {"y_err": torch.full((20_000,), noise)}
    sigma = torch.tensor(0.3**2 + noise**2).sqrt()
    truth = normal_log_prob(columns["y"], ((columns["x"] - 100) / 5).sin(), sigma)
    assert (estimator.log_prob("y", columns) - truth).abs().mean() < 0.03


def test_its_loss_is_that_of_sbi(estimator):
    columns = examples(50, 100)
    theirs = estimator.densities["y"].loss(columns["y"][:, None], columns["x"][:, None])
    torch.testing.assert_close(estimator.loss(columns), theirs, rtol=0, atol=1e-3)


def test_it_reloads_exactly_and_notices_changed_weights(estimator, tmp_path):
    path, columns = tmp_path / "estimator", examples(50, 100)
    estimator.save(path)
    loaded = Estimator.load(path)
    assert torch.equal(loaded.loss(columns), estimator.loss(columns))
    assert (loaded.ranges, loaded.provenance) == (estimator.ranges, estimator.provenance)

    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {k: v * 1.1 if "weight" in k else v for k, v in load_file(path).items()}
    save_file(tensors, tmp_path / "changed", metadata)
    with pytest.raises(InputError, match="values saved with it"):
        Estimator.load(tmp_path / "changed")


def test_a_pickle_is_never_opened(estimator, tmp_path):
    torch.save(estimator.state_dict(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match="not an estimator"):
        Estimator.load(tmp_path / "weights.pt")
