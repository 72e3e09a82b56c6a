"""Lensed quasars in the galaxies of realistic_arcs.py, fitted with default settings.

    python benchmarks/realistic_quasars.py FOLDER [LENSES [SEED]]

Their images are microlensed, and their PSF has wings and spikes beyond its stamp. Every third has a
satellite, every fourth a host 2.5 magnitudes fainter, and every fifth a saturated core.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from astropy.cosmology import FlatLambdaCDM
from fits_cutouts import quasar_cells, save_files
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LensModel.Solver.lens_equation_solver import LensEquationSolver
from realistic_arcs import ZERO_POINT, Lens, sersic

import sbi_lens

TRUE_H0, Z_LENS, Z_SOURCE, MICROLENSING = 70.0, 0.5, 2.0, 0.3


def centre_of(keywords):
    return complex(keywords["center_x"], keywords["center_y"])


def with_sphere(lens, offset, theta_e, magnitude=None):
    """A galaxy this far from the lens, which is dark unless it has a magnitude."""
    place = centre_of(lens.mass[0][1]) + offset
    sphere = ("SIS", {"theta_E": theta_e, "center_x": place.real, "center_y": place.imag})
    light = [sersic(magnitude, 0.15, 2.0, 0j, place)] if magnitude else []
    pull = theta_e * offset / abs(offset)  # the source moves with it, and so stays behind the lens
    source = [
        part | {"center_x": part["center_x"] + pull.real, "center_y": part["center_y"] + pull.imag}
        for part in lens.source
    ]
    return replace(lens, mass=[*lens.mass, sphere], light=lens.light + light, source=source)


@dataclass
class Quasar:
    lens: Lens  # with the images as its points
    delays: np.ndarray

    @classmethod
    def within(cls, lens, rng, magnitude=22.0):
        """At the centre of a lens's source."""
        names, keywords = map(list, zip(*lens.mass, strict=True))
        universe = {"z_lens": Z_LENS, "z_source": Z_SOURCE, "cosmo": FlatLambdaCDM(TRUE_H0, 0.3)}
        model, source = LensModel(names, **universe), centre_of(lens.source[0])
        x, y = LensEquationSolver(model).image_position_from_source(
            source.real, source.imag, keywords, min_distance=0.03, search_window=7
        )
        gains = np.abs(model.magnification(x, y, keywords))
        x, y, gains = (values[gains > 0.3][:4] for values in (x, y, gains))
        flux = (
            gains * 10 ** (0.4 * (ZERO_POINT - magnitude)) * rng.lognormal(0, MICROLENSING, len(x))
        )
        times = model.arrival_time(x, y, keywords)
        return cls(
            replace(lens, points=tuple(zip(x + 1j * y, flux, strict=True))), times - times[0]
        )

    def cells(self, rng):
        """Rough positions, and delays to a quarter of a day."""
        places, n = np.array([place for place, _ in self.lens.points]), len(self.delays)
        x, y = (
            np.pad(v + rng.normal(0, 0.02, n), (0, 4 - n), constant_values=np.nan)
            for v in (places.real, places.imag)
        )
        delays = np.pad(self.delays + rng.normal(0, 0.25, n), (0, 4 - n), constant_values=np.nan)
        known = {"z_lens": Z_LENS, "z_source": Z_SOURCE, "kappa_ext_err": 0.0}
        return quasar_cells(x, y, delays) | known | self.lens.truth | {"true_images": n}


def with_host(lens, brighter):
    source = [part | {"amp": part["amp"] * 10 ** (0.4 * brighter)} for part in lens.source]
    return replace(lens, source=source)


def write_lenses(folder, n, seed):
    for index in range(n):
        rng = np.random.default_rng([seed, index])
        lens, faint = Lens.drawn(rng), index % 4 == 3
        lens, theta_e = with_host(lens, 0.5 - 2.5 * faint), lens.truth["true_theta_e"]
        if satellite := index % 3 == 2:
            offset = rng.uniform(1.3, 1.8) * theta_e * np.exp(2j * np.pi * rng.random())
            lens = with_sphere(
                lens, offset, rng.uniform(0.07, 0.15) * theta_e, rng.uniform(21.5, 22.5)
            )
        quasar = Quasar.within(lens, rng, rng.uniform(21, 22.5))
        arrays = quasar.lens.observed(rng, hits=index % 2 * 10)
        if index % 5 == 4:
            arrays["image"] = arrays["image"].clip(max=0.4 * arrays["image"].max())
        row = {"name": f"quasar{index}", "pixel_scale": 0.05, "zero_point": ZERO_POINT}
        row |= {"host": "faint" if faint else "clear", "satellite": satellite}
        yield row | quasar.cells(rng) | save_files(folder, index, **arrays)


def main(folder, n=60, seed=1):
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(write_lenses(folder, int(n), int(seed))).to_csv(
        folder / "catalogue.csv", index=False
    )
    result = sbi_lens.fit_images(folder / "catalogue.csv", out=folder / "fit", overwrite=True)
    ok = result.lenses[result.lenses["status"] == "ok"].assign(true_h0=TRUE_H0)
    h0 = f"{result.parameters['h0']['median']:.1f} ± {result.posterior.sigma('h0'):.1f}"
    print(f"{len(ok)} of {n} ok, in a median of {ok['seconds'].median():.1f} s; H0 {h0}")
    print(pd.crosstab(ok["satellite"], ok["n_satellites"]))
    for host, lenses in ok.groupby("host"):
        for name in ("theta_e", "gamma", "h0"):
            miss, errors = lenses[name] - lenses[f"true_{name}"], lenses[f"{name}_err"]
            print(
                f"{len(lenses)} {host} hosts, {name}: bias "
                f"{miss.mean():+.3f}, median error {errors.median():.3f}, pulls "
                f"{np.sqrt(((miss / errors) ** 2).mean()):.2f} rms and "
                f"{(miss / errors).abs().max():.1f} at most"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
