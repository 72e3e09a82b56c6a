"""One park2021 lens by lenstronomy's particle swarm and MCMC, beside our refined fit.

    python benchmarks/peer_lens_fit.py [SEED]

lenstronomy starts from the truth, and its chain is short, so its cost is a lower limit.
"""

import contextlib
import io
import sys
import time
import warnings

import numpy as np
import torch
from arviz_stats.base import array_stats
from lenstronomy.Workflow.fitting_sequence import FittingSequence
from lenstronomy_peer import Peer

import sbi_lens
from sbi_lens.analyses.estimators import ImageNetworks
from sbi_lens.imaging.data.observation import Observation
from sbi_lens.imaging.fit.fitter import LensFitter
from sbi_lens.imaging.mocks.cutouts import mock_cutout
from sbi_lens.runtime.columns import split
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows

WALKERS, STEPS = 64, 300


def around(parts, fixed=()):
    """lenstronomy's start, spread, fixed values, and lower and upper limits."""

    def moved(share, step):
        return [{k: share * v + step for k, v in part.items()} for part in parts]

    held = [{k: v for k, v in part.items() if k in fixed} for part in parts]
    return parts, moved(0, 0.01), held, moved(1, -0.24), moved(1, 0.24)


def with_lenstronomy(simulator, mock):
    peer, seen = Peer(simulator), simulator.instrument.observe(mock)
    row = {name: values[0].numpy() for name, values in mock.items()}
    lens, host, light = peer.keywords(row)
    x, y = (row[f"true_image_{k}"][np.isfinite(row["x"])].astype(float) for k in "xy")
    corner = peer.camera.Data.radec_at_xy_0
    data = {"image_data": seen["image"][0].numpy(), "noise_map": seen["noise"][0].numpy()}
    data |= {"ra_at_xy_0": corner[0], "dec_at_xy_0": corner[1]}
    data["transform_pix2angle"] = simulator.instrument.pixel_scale * np.eye(2)
    psf = {"psf_type": "PIXEL", "kernel_point_source": peer.camera.PSF.kernel_point_source}
    band = [data, psf, {"point_source_supersampling_factor": 1}]
    sequence = FittingSequence(
        {"multi_band_list": [band], "multi_band_type": "single-band"},
        {
            "lens_model_list": ["EPL_NUMBA", "SHEAR"],
            "source_light_model_list": ["SERSIC_ELLIPSE"],
            "lens_light_model_list": ["SERSIC_ELLIPSE"],
            "point_source_model_list": ["LENSED_POSITION"],
        },
        {
            "joint_source_with_point_source": [[0, 0]],
            "joint_lens_with_light": [[0, 0, ["center_x", "center_y"]]],
            "num_point_source_list": [len(x)],
        },
        {"source_position_likelihood": True, "source_position_sigma": 0.001},
        {
            "lens_model": around(lens, ("ra_0", "dec_0")),
            "source_model": around(host),
            "lens_light_model": around(light),
            "point_source_model": around([{"ra_image": x, "dec_image": y}]),
        },
    )
    swarm = {"sigma_scale": 1, "n_particles": 50, "n_iterations": 100}
    chain = {"n_burn": 0, "n_run": STEPS, "n_walkers": WALKERS, "sigma_scale": 0.01}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        _, samples, names, _ = sequence.fit_sequence([["PSO", swarm], ["emcee", chain]])[-1]
    return samples[:, names.index("gamma_lens0")].reshape(STEPS, WALKERS)[STEPS // 2 :].T


def main(seed=0):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    config = sbi_lens.load_config("park2021")
    simulator, networks = config.simulator("survey"), ImageNetworks.with_own(None, CPU)
    fitter = LensFitter(networks, "refined", config.prior, config.model, config.sampling)
    mocks, marks = list(split(simulate_rows(simulator, int(seed), 0, 41), 1)), []
    for mock in mocks:
        fit = fitter(Observation((mock_cutout(simulator, mock),)), Random(0, "benchmark"))
        marks.append(time.process_time())
    slopes, ours = fit.draws["gamma"], np.diff(marks).mean()
    print(f"sbi_lens: {ours:.2f} core-s a lens; the last has a slope of ", end="")
    print(f"{slopes.mean():.3f} ± {slopes.std():.3f}, {fit.diagnostics['ess']:.0f} effective draws")
    slopes, theirs = with_lenstronomy(simulator, mocks[-1]), time.process_time() - marks[-1]
    print(f"lenstronomy: {theirs:.0f} core-s, {theirs / ours:.0f}x; ", end="")
    print(
        f"{slopes.mean():.3f} ± {slopes.std():.3f}, {array_stats.ess(slopes):.0f} effective draws"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
