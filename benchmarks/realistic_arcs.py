"""Galaxy lenses that no Sersic model fits, drawn by lenstronomy and fitted with default settings.

    python benchmarks/realistic_arcs.py FOLDER [LENSES [SEED]]

Each has a twisted bulge and disc, multipoles, a clumpy source, a PSF of the wrong width, and noise
that is correlated by 0.53 between neighbours. Some have neighbours and cosmic rays. None is masked.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from fits_cutouts import save_files
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from scipy.ndimage import affine_transform, gaussian_filter
from scipy.signal import fftconvolve

import sbi_lens
from sbi_lens.imaging.data.psf import hst_like

ZERO_POINT, SKY_NOISE, EXPOSURE, FINE = 26.0, 0.2, 3000.0, 3  # the noise is in a square arcsec
MARGIN = 12  # pixels, for light that blurs in from outside
DRIZZLING = 0.63  # pixels: smoothing by this much correlates neighbours by 0.53


def sersic(magnitude, radius, index, shape, place):
    keywords = {"R_sersic": radius, "n_sersic": index, "e1": shape.real, "e2": shape.imag}
    keywords |= {"center_x": place.real, "center_y": place.imag, "amp": 1.0}
    flux = LightModel(["SERSIC_ELLIPSE"]).total_flux([keywords])[0]
    return keywords | {"amp": 10 ** (0.4 * (ZERO_POINT - magnitude)) / flux}


def shine(parts, x, y):
    return LightModel(["SERSIC_ELLIPSE"] * len(parts)).surface_brightness(x, y, parts)


def moved(star, corner, shape):
    return affine_transform(star, np.ones(2), -corner, shape, mode="grid-constant")


@dataclass
class Lens:
    mass: list  # pairs of lenstronomy's name and keywords
    light: list
    source: list
    points: tuple = ()  # a quasar's images, as pairs of a position and a flux

    @classmethod
    def drawn(cls, rng, theta_e=None, neighbours=0):
        def scatter(sigma):
            return complex(*rng.normal(0, sigma, 2))

        def around(radius):
            return radius * np.exp(2j * np.pi * rng.random())

        theta_e = theta_e or rng.uniform(0.7, 1.7)
        centre, shape, magnitude = scatter(0.1), scatter(0.1), rng.uniform(17.2, 19)
        at = {"center_x": centre.real, "center_y": centre.imag}
        own, shear = 0.8 * shape + scatter(0.06), scatter(0.035)
        galaxy = {"theta_E": theta_e, "gamma": rng.normal(2.05, 0.17), "e1": own.real}
        mass = [("EPL", galaxy | {"e2": own.imag} | at)]
        mass += [("SHEAR", {"gamma1": shear.real, "gamma2": shear.imag})]
        for order, sigma in ((3, 0.004), (4, 0.008)):
            wave = theta_e * scatter(sigma)
            mass += [("MULTIPOLE", {"m": order, "a_m": abs(wave), "phi_m": np.angle(wave)} | at)]
        radius = theta_e * rng.uniform(0.6, 1.6)
        light = [
            sersic(magnitude, radius, rng.uniform(2.5, 4.5), shape, centre),
            sersic(magnitude + 1.2, 1.3 * radius, 1.0, 1.3 * shape + scatter(0.04), centre),
        ]
        for _ in range(neighbours):
            place = centre + around(rng.uniform(1.7, 2.6) * theta_e)
            light += [sersic(rng.uniform(22, 24), rng.uniform(0.08, 0.3), 1.5, scatter(0.1), place)]
        place = centre + around(0.45 * theta_e * np.sqrt(rng.random()))
        size, magnitude = np.exp(rng.uniform(np.log(0.07), np.log(0.3))), rng.uniform(22.5, 24.5)
        source = [sersic(magnitude, size, rng.uniform(0.7, 1.5), scatter(0.15), place)]
        for _ in range(4):
            dim = magnitude + rng.uniform(1.7, 3.5)
            source += [sersic(dim, rng.uniform(0.02, 0.05), 0.7, 0j, place + scatter(size))]
        return cls(mass, light, source)

    @property
    def truth(self):
        own = self.mass[0][1]
        return {"true_theta_e": own["theta_E"], "true_gamma": own["gamma"]}

    def observed(self, rng, scale=0.05, pixels=120, seeing=0.06, turn=1, shift=0j, hits=0):
        """`image`, `noise` and `psf`. A pixel at z from the middle sees turn * z + shift."""
        size = FINE * (pixels + 2 * MARGIN)
        along = scale / FINE * (np.arange(size) - (size - 1) / 2)
        sky = (turn * (along + 1j * along[:, None]) + shift).ravel()
        names, keywords = zip(*self.mass, strict=True)
        bent = LensModel(list(names)).ray_shooting(sky.real, sky.imag, list(keywords))
        light = shine(self.light, sky.real, sky.imag) + shine(self.source, *bent)
        star = hst_like(2 * scale / FINE)  # at half the wavelength
        cut = len(star) // 2 - (FINE * min(25, len(star) // FINE // 2 * 2 - 1)) // 2
        whole, star = star, star[cut:-cut, cut:-cut]

        def binned(fine):
            return fine.reshape(len(fine) // FINE, FINE, -1, FINE).sum((1, 3))

        true, stated = (gaussian_filter(star, w * seeing / 2.355 * FINE / scale) for w in (1.2, 1))
        light = light.reshape(len(along), -1) * (scale / FINE) ** 2
        light = fftconvolve(light, true / true.sum(), "same")
        whole = gaussian_filter(whole, 1.2 * seeing / 2.355 * FINE / scale) / true.sum()
        for position, flux in self.points:
            at = ((position - shift) / turn - (1 + 1j) * along[0]) * FINE / scale
            light += flux * moved(
                whole, np.array([at.imag, at.real]) - len(whole) // 2, light.shape
            )
        clean = binned(light)[MARGIN:-MARGIN, MARGIN:-MARGIN]
        noise = np.sqrt((SKY_NOISE * scale) ** 2 / 16 + clean.clip(0) / EXPOSURE)
        grain = gaussian_filter(rng.normal(size=clean.shape), DRIZZLING)
        image = clean + noise * grain / grain.std()
        for _ in range(hits):
            streak = rng.integers(3, pixels - 3, (2, 1)) + rng.integers(-1, 2, (2, 1)) * np.arange(
                3
            )
            image[tuple(streak)] += noise.min() * 10 ** rng.uniform(1, 2.5)
        return {"image": image, "noise": noise, "psf": binned(stated)}


def write_lenses(folder, n, seed):
    for index in range(n):
        rng = np.random.default_rng([seed, index])
        lens = Lens.drawn(rng, neighbours=index % 3)
        row = {"name": f"arcs{index}", "pixel_scale": 0.05, "zero_point": ZERO_POINT}
        yield (
            row | lens.truth | save_files(folder, index, **lens.observed(rng, hits=index % 2 * 10))
        )


def main(folder, n=50, seed=1):
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(write_lenses(folder, int(n), int(seed)))
    table.to_csv(folder / "catalogue.csv", index=False)
    result = sbi_lens.fit_images(folder / "catalogue.csv", out=folder / "fit", overwrite=True)
    lenses = result.lenses[result.lenses["status"] == "ok"]
    print(f"{len(lenses)} of {len(table)} ok, in a median of {lenses['seconds'].median():.1f} s")
    for name in ("theta_e", "gamma"):
        miss = lenses[name] - lenses[f"true_{name}"]
        pulls = (miss / lenses[f"{name}_err"]).abs()
        print(
            f"{name}: bias {miss.mean():+.3f}, scatter {miss.std():.3f}, the 68% and 95% intervals "
            f"cover {(pulls < 1).mean():.0%} and {(pulls < 1.96).mean():.0%}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
