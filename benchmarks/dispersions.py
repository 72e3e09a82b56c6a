"""Velocity dispersions beside lenstronomy's, whose Monte Carlo integral is run to about 0.1%.

OMP_NUM_THREADS=1 python benchmarks/dispersions.py
"""

import time

import numpy as np
import torch

from sbi_lens.physics.jeans import Aperture, dispersion

# Einstein radius, slope, half-light radius, r_ani over it, and the aperture.
CASES = [
    (1.1, 2.0, 0.8, 1.0, Aperture(1.5, 0.7)),
    (1.6, 2.3, 1.9, 0.3, Aperture(0.7, 0.6, 1.2)),
    (0.7, 1.7, 0.5, 4.0, Aperture(3.0, 1.5)),
    (2.4, 2.1, 3.0, 0.1, Aperture(1.0, 0.1, 3.0)),
    (1.0, 1.5, 1.2, 2.0, Aperture(0.4, 0.3)),
]


def ours(theta_e, gamma, r_eff, anisotropy, aperture, rows=1):
    lens = (torch.full((rows,), value) for value in (theta_e, gamma, r_eff, anisotropy))
    return dispersion(*lens, aperture.weights())[0].item()


def theirs(theta_e, gamma, r_eff, anisotropy, aperture, draws):
    from lenstronomy.GalKin.galkin import Galkin

    shape = {"aperture_type": "shell", "r_in": 0, "r_out": aperture.width / 2}
    if aperture.length:
        shape = {"aperture_type": "slit", "width": aperture.width, "length": aperture.length}
    galkin = Galkin(
        {"anisotropy_model": "OM"},
        shape,
        {"psf_type": "GAUSSIAN", "fwhm": aperture.seeing},
        {"d_d": 1000, "d_s": 1500, "d_ds": 1500},
        {"interpol_grid_num": 1000, "max_integrate": 1000, "min_integrate": 1e-4},
        analytic_kinematics=True,
    )
    np.random.seed(0)
    mass = {"theta_E": theta_e, "gamma": gamma}
    return galkin.dispersion(mass, {"r_eff": r_eff}, {"r_ani": anisotropy * r_eff}, draws)


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


if __name__ == "__main__":
    ours(*CASES[0]), theirs(*CASES[0], 10)
    for case in CASES:
        (found, alone), batch = timed(ours, *case), timed(ours, *case, 500)[1] / 500
        expected, slow = timed(theirs, *case, 50_000)
        print(
            f"{found:6.1f} km/s, {found / expected - 1:+.2%} from lenstronomy, which takes "
            f"{slow:.1f} s. Here {alone * 1e3:.1f} ms, or {batch * 1e6:.0f} us each of 500"
        )
