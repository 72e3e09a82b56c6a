"""Mocks made again by lenstronomy, at the numerics of coarse rendering."""

import numpy as np
from astropy.cosmology import FlatLambdaCDM
from lenstronomy.Data.pixel_grid import PixelGrid
from lenstronomy.Data.psf import PSF
from lenstronomy.ImSim.image_model import ImageModel
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LensModel.Solver.lens_equation_solver import LensEquationSolver
from lenstronomy.LightModel.light_model import LightModel
from lenstronomy.PointSource.point_source import PointSource
from lenstronomy.Util.constants import delay_arcsec2days


class Peer:
    """EPL_NUMBA with the analytical solver and reused objects is lenstronomy at its fastest."""

    def __init__(self, simulator, profile="EPL_NUMBA", numerics=None, **psf):
        self.instrument = instrument = simulator.instrument
        self.lens, self.light = LensModel([profile, "SHEAR"]), LightModel(["SERSIC_ELLIPSE"])
        self.solver = LensEquationSolver(self.lens)
        self.universe = FlatLambdaCDM(simulator.universe.h0, simulator.universe.omega_m)
        rows, columns = instrument.shape
        scale = instrument.pixel_scale
        grid = PixelGrid(
            columns, rows, scale * np.eye(2), scale * (1 - columns) / 2, scale * (1 - rows) / 2
        )
        kernel = simulator.psf_in(instrument.seeing).kernel.double().numpy()
        self.camera = ImageModel(
            grid,
            PSF("PIXEL", kernel_point_source=kernel, **psf),
            self.lens,
            self.light,
            self.light,
            PointSource(["UNLENSED"]),
            kwargs_numerics=numerics or {"point_source_supersampling_factor": 1},
        )

    def keywords(self, mock):
        """For the lens, the host and the lens light, from one row of NumPy values."""
        true = {
            k.removeprefix("true_"): v.astype(float) for k, v in mock.items() if k[:5] == "true_"
        }
        centre = {name: true[name] for name in ("center_x", "center_y")}
        lens = [
            {"theta_E": true["theta_e"], **{k: true[k] for k in ("gamma", "e1", "e2")}, **centre},
            {"gamma1": true["gamma1"], "gamma2": true["gamma2"]}
            | {"ra_0": true["center_x"], "dec_0": true["center_y"]},
        ]
        galaxies = []
        for name, place in (("host", "source"), ("light", "light")):
            shape = {"R_sersic": true[f"{name}_radius"], "n_sersic": true[f"{name}_index"]}
            shape |= {k: true[f"{name}_{k}"] for k in ("e1", "e2")}
            shape |= {f"center_{k}": true[f"center_{k}"] + true[f"{place}_{k}"] for k in "xy"}
            unit_flux = self.light.total_flux([shape | {"amp": 1}])[0]
            galaxies.append([shape | {"amp": self.counts(true[f"{name}_mag"]) / unit_flux}])
        return lens, *galaxies

    def counts(self, magnitude):
        return 10 ** (-0.4 * (magnitude - self.instrument.zero_point))

    def solve(self, lens, host):
        source = host[0]["center_x"], host[0]["center_y"]
        return self.solver.image_position_from_source(*source, lens, solver="analytical")

    def without_central(self, x, y, lens):
        outer = np.hypot(x - lens[0]["center_x"], y - lens[0]["center_y"]) > 1e-5
        outer &= (self.lens.magnification(x, y, lens) < 0) | (self.lens.kappa(x, y, lens) < 1)
        return x[outer], y[outer]

    def delays(self, x, y, lens, mock):
        near, far = (
            self.universe.comoving_distance(float(mock[k])).value for k in ("z_lens", "z_source")
        )
        lags = self.lens.fermat_potential(x, y, lens)
        return delay_arcsec2days(lags - lags[0], near * far / (far - near)) * (
            1 - float(mock["true_kappa_ext"])
        )

    def render(self, lens, host, light, x, y, magnitudes):
        quasar = [
            {"ra_image": x, "dec_image": y, "point_amp": self.counts(magnitudes.astype(float))}
        ]
        return self.camera.image(lens, host, light, quasar)


def worst_differences(simulator, mocks):
    """Over all rows: lenses with other images; then mas, days, and pixels in units of the noise."""
    peer, noise = Peer(simulator, "EPL"), simulator.instrument.observe(mocks)["noise"].numpy()
    others, worst = 0, np.zeros(3)
    for row in range(len(noise)):
        mock = {name: values[row].numpy() for name, values in mocks.items()}
        lens, host, light = peer.keywords(mock)
        x, y = peer.without_central(*peer.solve(lens, host), lens)
        if len(x) != np.isfinite(mock["x"]).sum():
            others += 1
            continue
        ours = {k: mock[f"true_{k}"][: len(x)] for k in ("image_x", "image_y", "image_mag", "dt")}
        pixels = peer.render(lens, host, light, x, y, ours["image_mag"])
        differences = [
            1000 * np.hypot(x - ours["image_x"], y - ours["image_y"]),
            peer.delays(x, y, lens, mock) - ours["dt"],
            (pixels - mock["noise_free"]) / noise[row],
        ]
        worst = np.maximum(worst, [abs(difference).max() for difference in differences])
    return others, *worst.tolist()
