"""Rendering and training must keep a GPU busy: few operations, and none that waits for the host."""

import pytest
import torch
from pretend_gpu import GPU, PretendGpu
from torch.nn.utils import clip_grad_norm_

import sbi_lens
from sbi_lens.analyses.kinds import analysis_of
from sbi_lens.imaging.model.camera import Camera
from sbi_lens.neural.training import optimisers_for, training_step
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.runtime.columns import take, to_device
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="only the stand-in counts")
SMALL = Architecture(width=32, depth=2, components=2)


def counted(gpu, work):
    work()  # the first call fills caches
    gpu.operations = gpu.waits = 0
    work()
    return gpu.operations, gpu.waits


@pytest.mark.parametrize("name", ["park2021", "galaxies", "realistic", "image-estimator"])
def test_a_rendering_never_waits(name, monkeypatch):
    simulator = sbi_lens.load_config(
        name, instrument={"pixels": 24, "rendering": "accurate" if name == "galaxies" else "coarse"}
    ).simulator("survey")
    render, found = Camera.render, []
    with PretendGpu() as gpu:

        def measured(camera, scenes):
            found.extend(
                counted(gpu, lambda n=n: render(camera, take(scenes, slice(n)))) for n in (2, 40)
            )
            raise StopIteration

        monkeypatch.setattr(Camera, "render", measured)
        monkeypatch.setattr(type(simulator), "batch_size", 40)
        with pytest.raises(StopIteration):
            simulator(Random(0, "", device=GPU))
    assert found[0] == found[1]
    operations, waits = found[0]
    assert waits == 0
    assert operations < 1500


def own(**training):
    def noisy(true, rng):
        return {"x": rng.normal(true["a"], 0.1), "y": rng.poisson(5, len(true["a"]))}

    simulator = {"function": noisy, "batched": True}
    return sbi_lens.CustomConfig(
        simulator=simulator,
        prior={"a": {"normal": (0, 1)}, "b": {"uniform": (0, 1)}},
        training=training,
    )


@pytest.mark.parametrize(
    "config",
    ["quickstart", "image-estimator", own(), own(density="mixture"), own(target="likelihood")],
    ids=["population", "images", "flow", "mixture", "likelihood"],
)
def test_a_training_step_never_waits(config, monkeypatch):
    settings = sbi_lens.load_config(config)
    simulator = settings.simulator("training")
    if getattr(simulator, "kind", "") == "images":
        monkeypatch.setattr(type(simulator), "batch_size", 40)
    build, prepare = analysis_of(settings).network(simulator, SMALL, None)
    examples = prepare(Random(0, ""), simulate_rows(simulator, 0, 0, 40))
    network = build(examples)
    with PretendGpu() as gpu:
        optimisers, batch = optimisers_for(network.to(GPU)), to_device(examples, GPU)
        operations, waits = counted(
            gpu, lambda: training_step(network, optimisers, batch, 40, 1e-3)
        )
        # torch groups gradients by their real device, which the stand-in takes for a move.
        clipping = counted(gpu, lambda: clip_grad_norm_(network.parameters(), 1.0, foreach=True))[1]
    assert waits == clipping <= 1
    assert operations < 2000
