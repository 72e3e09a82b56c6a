"""Times realistic mocks on one core, beside lenstronomy with the same parts and numerics.

OMP_NUM_THREADS=1 python benchmarks/peer_realistic.py
"""

import time
import warnings

import numpy as np
import torch
from lenstronomy.ImSim.image_model import ImageModel
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from lenstronomy_peer import Peer
from peer_simulation import median_times, ours
from scipy.ndimage import convolve

import sbi_lens
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random

ROUNDS, PEER_ROWS = 5, 60


def with_lenstronomy(simulator, mocks):
    """It draws only the parts that each lens has, and is handed the source's texture ready made."""
    peer, rng = Peer(simulator), np.random.default_rng(0)
    texture, cameras = rng.random((48, 48)), {}

    def camera(satellite, lights):
        if (satellite, lights) not in cameras:
            cameras[satellite, lights] = ImageModel(
                peer.camera.Data,
                peer.camera.PSF,
                LensModel(["EPL_NUMBA", "SHEAR", "MULTIPOLE", "MULTIPOLE", *["SIS"] * satellite]),
                LightModel(["SERSIC_ELLIPSE", "INTERPOL"]),
                LightModel(["SERSIC_ELLIPSE"] * lights),
            )
        return cameras[satellite, lights]

    rows = [{k: values[row].numpy() for k, values in mocks.items()} for row in range(PEER_ROWS)]
    models = [peer.keywords(row) for row in rows]
    realism = simulator.realism
    counts = (
        1
        + (rng.random(PEER_ROWS) < realism.discs)
        + rng.binomial(4, realism.neighbours / 4, PEER_ROWS)
    )

    def run(_):
        for row, (lens, host, light), lights in zip(rows, models, counts, strict=True):
            peer.solve(lens, host)
            place = {name: host[0][name] for name in ("center_x", "center_y")}
            mass = [*lens, *({"m": m, "a_m": 0.01, "phi_m": 0.3} for m in (3, 4))]
            satellite = int(row["true_satellite1_theta_e"] > 0)
            mass += [{"theta_E": 0.1, "center_x": 1.0, "center_y": 1.0}] * satellite
            source = [*host, {"image": texture, "amp": 1, "phi_G": 0.5, "scale": 0.04} | place]
            model = camera(satellite, lights + satellite)
            model.SourceModel.delete_interpol_caches()
            pixels = model.image(mass, source, light * (lights + satellite))
            noise = convolve(rng.normal(size=pixels.shape), np.ones((3, 3)) / 3)
            pixels += np.sqrt(abs(pixels) / 2260 + 1e-4) * noise
        return PEER_ROWS

    return run


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    instrument = {"name": "euclid", "rendering": "coarse"}
    simulator = sbi_lens.load_config("realistic", instrument=instrument).simulator("survey")
    runs = {"sbi_lens": ours(simulator, CPU)}
    runs["lenstronomy"] = with_lenstronomy(simulator, simulator(Random(0, "benchmark")))
    mine, theirs = median_times(runs, ROUNDS, time.process_time).values()
    print(f"{1000 * mine:.2f} ms an image; lenstronomy {1000 * theirs:.2f}: {theirs / mine:.1f}x")


if __name__ == "__main__":
    main()
