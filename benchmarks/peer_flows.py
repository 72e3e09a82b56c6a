"""A user's simulator beside plain sbi's spline flow, on two tasks of Lueckmann et al. 2021.

python benchmarks/peer_flows.py FOLDER [SIMULATIONS...]

Both get the same simulations and one core. The score is sbi's C2ST against exact posterior draws,
where 0.5 is perfect, averaged over observations. sbi's figures are kept in the folder.
"""

import contextlib
import io
import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from sbi.inference import NPE
from sbi.neural_nets import posterior_nn
from sbi.utils import BoxUniform
from sbi.utils.metrics import c2st

import sbi_lens
from sbi_lens.runtime.progress import quiet

OBSERVATIONS, DRAWS = 5, 2000


def _crescent(a, b):
    return np.stack([0.25 - abs(a + b) / 2**0.5, (b - a) / 2**0.5], -1)


def _arc(n, rng):
    angle, radius = rng.uniform(-np.pi / 2, np.pi / 2, n), rng.normal(0.1, 0.01, n)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1)


def moons(true, rng):
    return {"x": _crescent(true["t0"], true["t1"]) + _arc(len(true["t0"]), rng)}


def moons_posterior(x, rng):
    """The simulator run backwards."""
    n = 50 * DRAWS
    across, along = (x - _arc(n, rng) - [0.25, 0]).T
    total = across * rng.choice([-1, 1], n)
    theta = np.stack([total - along, total + along], 1) / 2**0.5
    return theta[(across < 0) & (abs(theta) < 1).all(1)][:DRAWS]


def slcp(true, rng):
    z, rho = rng.normal(size=(2, 4, len(true["t0"]))), np.tanh(true["t4"])
    first = true["t0"] + true["t2"] ** 2 * z[0]
    second = true["t1"] + true["t3"] ** 2 * (rho * z[0] + np.sqrt(1 - rho**2) * z[1])
    return {"x": np.stack([first.T, second.T], -1).reshape(-1, 8)}


def slcp_posterior(x, rng):
    """Given the covariance, the mean's likelihood is Gaussian. The rest is importance sampled."""
    n, points = 2_000_000, x.reshape(4, 2)
    theta = rng.uniform(-3, 3, (n, 5))
    scales, rho = theta[:, 2:4] ** 2, np.tanh(theta[:, 4])
    u, v = ((points - points.mean(0))[:, None] / scales).transpose(2, 0, 1)
    logs = -((u**2 - 2 * rho * u * v + v**2).sum(0) / (1 - rho**2)) / 2
    logs -= 3 * np.log(scales.prod(1) * np.sqrt(1 - rho**2))
    z = rng.normal(size=(2, n))
    theta[:, :2] = (
        points.mean(0) + scales / 2 * np.c_[z[0], rho * z[0] + np.sqrt(1 - rho**2) * z[1]]
    )
    weights = np.exp(logs - logs.max()) * (abs(theta) < 3).all(1)
    return theta[rng.choice(n, DRAWS, p=weights / weights.sum())]


TASKS = {"two moons": (moons, moons_posterior, 2, 1.0), "SLCP": (slcp, slcp_posterior, 5, 3.0)}


def ours(config, store, folder):
    with quiet():
        network = sbi_lens.train(config, store.path, out=folder / "ours", overwrite=True).estimator
    return network.to_sbi()


def theirs(config, store, folder):
    mocks, limits = store.read(), torch.tensor([v.uniform for v in config.prior.values()]).T
    theta = torch.stack([mocks[f"true_{name}"] for name in config.prior], 1).float()
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):  # for sbi's logs
        trainer = NPE(BoxUniform(*limits), posterior_nn("nsf"), show_progress_bars=False)
        trainer.append_simulations(theta, mocks["x"].float()).train()
    return trainer.build_posterior()


def measured(train, task, n, folder):
    simulate, exact, size, reach = TASKS[task]
    prior = {f"t{k}": {"uniform": (-reach, reach)} for k in range(size)}
    config = sbi_lens.CustomConfig(simulator={"function": simulate, "batched": True}, prior=prior)
    with quiet():
        store = sbi_lens.simulate(
            config, n, out=folder / f"{task}-{n}.zarr", workers=0, overwrite=True
        )
    start = time.process_time()
    posterior = train(config, store, folder)
    seconds, rng, scores = time.process_time() - start, np.random.default_rng(1), []
    observed = simulate({name: rng.uniform(-reach, reach, OBSERVATIONS) for name in prior}, rng)[
        "x"
    ]
    for x in observed:
        draws = posterior.sample((DRAWS,), x=torch.tensor(x).float(), show_progress_bars=False)
        scores.append(float(c2st(torch.tensor(exact(x, rng)).float(), draws)))
    return {"c2st": np.mean(scores), "seconds": seconds}


def main(folder, *sizes):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    (folder := Path(folder).absolute()).mkdir(exist_ok=True)
    for n in map(int, sizes or (10_000, 100_000)):
        for task in TASKS:
            if not (kept := folder / f"{task}-{n}.json").exists():
                torch.manual_seed(0)
                kept.write_text(json.dumps(measured(theirs, task, n, folder)))
            mine, stock = measured(ours, task, n, folder), json.loads(kept.read_text())
            print(
                f"{task}, {n:,}: C2ST {mine['c2st']:.3f} in {mine['seconds']:.0f} s; "
                f"sbi {stock['c2st']:.3f} in {stock['seconds']:.0f} s"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
