"""Times park2021 mocks on one core, beside lenstronomy and, if it is installed, caustics.

OMP_NUM_THREADS=1 python benchmarks/peer_simulation.py [DEVICE]
"""

import importlib.util
import sys
import time
import warnings

import numpy as np
import torch
from lenstronomy_peer import Peer, worst_differences

import sbi_lens
from sbi_lens.runtime.columns import split
from sbi_lens.runtime.random import Random

ROUNDS, PEER_ROWS = 7, 100


def ours(simulator, device):
    def run(seed):
        mocks = simulator(Random(seed, "benchmark", device=device))
        for batch in split(mocks, 128 if device.type == "cpu" else simulator.batch_size):
            image = simulator.instrument.observe(batch)["image"]
        image[-1].cpu()  # waits for a GPU
        return simulator.batch_size

    return run


def with_lenstronomy(simulator, mocks):
    peer, generator = Peer(simulator), np.random.default_rng(0)
    rows = [
        {name: values[row].numpy() for name, values in mocks.items()} for row in range(PEER_ROWS)
    ]
    models = [peer.keywords(row) for row in rows]

    def run(_):
        for lens, host, light in models:
            x, y = peer.solve(lens, host)
            magnitudes = 21 - 2.5 * np.log10(abs(peer.lens.magnification(x, y, lens)) + 1e-9)
            pixels = peer.render(lens, host, light, x, y, magnitudes)
            pixels += np.sqrt(abs(pixels) / 5400 + 0.0067**2) * generator.normal(size=pixels.shape)
        return PEER_ROWS

    return run


def with_caustics(simulator, batch):
    """Its render alone: no solver, quasar or noise. The best batch depends on the CPU's caches."""
    import caustics

    cosmology = caustics.FlatLambdaCDM()
    parts = caustics.EPL(cosmology), caustics.ExternalShear(cosmology)
    lens = caustics.SinglePlane(cosmology, parts, z_l=0.5, z_s=2.0)
    psf = simulator.psf_in(simulator.instrument.seeing).kernel
    camera = caustics.LensSource(
        lens, caustics.Sersic(), 0.08, 64, lens_light=caustics.Sersic(), psf=psf
    )
    usual = {"q": 0.7, "phi": 0.5, "Rein": 1.1, "t": 1.05, "n": 3.0, "Re": 0.5, "Ie": 1.0}
    values = torch.tensor([usual.get(p.name, 0.02) for p in camera.dynamic_params])
    values = values * (1 + 0.05 * torch.randn(batch, len(values)))

    def run(_):
        for _ in range(4):
            torch.vmap(camera)(values)
        return 4 * batch

    return run


def median_times(runs, rounds, clock):
    """Seconds an image. The runs take turns, so that a busy machine slows all alike."""
    times = {name: [] for name in runs}
    for seed in range(rounds + 1):
        for name, run in runs.items():
            start = clock()
            n = run(seed)
            times[name].append((clock() - start) / n)
    return {name: np.median(found[1:]) for name, found in times.items()}  # the first compiles


def main(device="cpu"):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    simulator = sbi_lens.load_config("park2021").simulator("survey")
    mocks = simulator(Random(int(time.time()), "benchmark"))
    print("Lenses with other images; worst mas, days, sigma:", worst_differences(simulator, mocks))
    runs = {"sbi_lens": ours(simulator, torch.device(device))}
    runs["lenstronomy"] = with_lenstronomy(simulator, mocks)
    if importlib.util.find_spec("caustics"):
        runs |= {f"caustics, {batch}": with_caustics(simulator, batch) for batch in (2, 4, 32)}
    medians = median_times(runs, ROUNDS, time.perf_counter)
    for name, median in medians.items():
        print(f"{name:12} {1000 * median:6.3f} ms an image, {median / medians['sbi_lens']:5.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
