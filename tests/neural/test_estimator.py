import signal
import threading
from functools import partial

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sbi_lens.errors import InputError, Stopped
from sbi_lens.inference.priors import normal_log_prob
from sbi_lens.neural import training
from sbi_lens.neural.column_estimator import ColumnEstimator
from sbi_lens.neural.training import Examples, train_estimator
from sbi_lens.neural.training_settings import Architecture, Schedule
from sbi_lens.runtime.random import Random


def examples(seed, n=20_000):
    x, noise = Random(seed, "test").normal(2, n)
    return {"x": 100 + 5 * x, "y": x.sin() + 0.3 * noise}


def fit(checkpoint, block, n_blocks, provenance):
    build = partial(ColumnEstimator, {"y": ["x"]}, Architecture(width=16, components=2))
    stream = Examples(block, n_blocks, examples(99))
    return train_estimator(build, stream, Schedule(batch_size=256), provenance, checkpoint, 0)


@pytest.fixture(scope="module")
def estimator(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("training") / "checkpoint", lambda i, _: examples(i), 8, {})


def test_a_stopped_training_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    asked = []

    def block(index, random):
        asked.append(index)
        if len(asked) == 3:
            raise KeyboardInterrupt
        return examples(random.integer(), 1000)

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "stopped", block, 4, {})
    with pytest.raises(InputError, match="other settings"):
        fit(tmp_path / "stopped", block, 4, {"seed": 1})
    resumed, whole = (fit(tmp_path / name, block, 4, {}) for name in ("stopped", "whole"))
    assert asked == [0, 1, 2, 2, 3, 0, 1, 2, 3]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert resumed.provenance == whole.provenance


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
    loaded = ColumnEstimator.load(path)
    assert torch.equal(loaded.loss(columns), estimator.loss(columns))
    assert (loaded.ranges, loaded.provenance) == (estimator.ranges, estimator.provenance)

    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {k: v * 1.1 if "weight" in k else v for k, v in load_file(path).items()}
    save_file(tensors, tmp_path / "changed", metadata)
    with pytest.raises(InputError, match="values saved with it"):
        ColumnEstimator.load(tmp_path / "changed")


def test_a_pickle_is_never_opened(estimator, tmp_path):
    torch.save(estimator.state_dict(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match="not an sbi_lens estimator"):
        ColumnEstimator.load(tmp_path / "weights.pt")


def test_sigterm_saves_a_checkpoint_at_the_end_of_the_block(tmp_path):
    asked, before = [], signal.getsignal(signal.SIGTERM)

    def block(index, random):
        asked.append(index)
        if len(asked) == 2:
            signal.raise_signal(signal.SIGTERM)
        return examples(random.integer(), 1000)

    # Tests spread over processes need not run in the main thread, the only one that signals reach.
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("not in the main thread")
    with pytest.raises(Stopped) as stopped:
        fit(tmp_path / "checkpoint", block, 4, {})
    assert (stopped.value.code, signal.getsignal(signal.SIGTERM)) == (143, before)
    assert fit(tmp_path / "checkpoint", block, 4, {}).provenance["examples_seen"] == 4000
    assert asked == [0, 1, 2, 3]
