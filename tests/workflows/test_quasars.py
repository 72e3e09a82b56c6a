"""Quasars that lenstronomy draws in clumpy hosts, through a wrong PSF, fitted by default."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from astropy.cosmology import FlatLambdaCDM
from astropy.io import fits
from fits_cutouts import on_sky, save_files
from scipy.signal import fftconvolve

import sbi_lens
from sbi_lens import InputError
from sbi_lens.io.cutouts import open_lens
from sbi_lens.io.image_catalogue import read_image_catalogue
from sbi_lens.runtime.devices import CPU

pytest.importorskip("lenstronomy")
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from realistic_arcs import ZERO_POINT, Lens, sersic
from realistic_quasars import TRUE_H0, Quasar, centre_of, with_host, with_sphere

SCALE, PIXELS = 0.08, 70


def quad(offset=0.03 + 0.02j):
    lens = Lens.drawn(np.random.default_rng(5), theta_e=1.1)
    lens.mass[0][1].update(gamma=2.2, e1=0.15, e2=0.05)
    place = centre_of(lens.mass[0][1]) + offset
    source = [sersic(22.5, 0.15, 1.0, 0.1j, place)]
    source += [sersic(25, 0.03, 0.7, 0j, place + step) for step in (0.15, -0.05 + 0.2j)]
    return replace(lens, source=source)


def observed(lens, **options):
    rng = np.random.default_rng(0)
    quasar = Quasar.within(lens, rng)
    return quasar.cells(rng), quasar.lens.observed(
        rng, **{"scale": SCALE, "pixels": PIXELS, "seeing": 0.14} | options
    )


def row(folder, cells, arrays, name="A"):
    files = save_files(folder, len(list(folder.iterdir())), **arrays)
    return {"name": name, "pixel_scale": SCALE, "zero_point": ZERO_POINT} | files | cells


def fit(rows, out, **options):
    return sbi_lens.fit_images(pd.DataFrame(rows), out=out, workers=0, **options)


def assert_right(found):
    assert (found["status"], found["light"]) == ("ok", "flexible")
    assert found["n_images"] == found["true_images"]
    for name in ("theta_e", "gamma"):
        assert abs(found[name] - found[f"true_{name}"]) < 3 * found[f"{name}_err"]
    assert np.isnan(found["h0"]) or abs(found["h0"] - TRUE_H0) < 2.5 * found["h0_err"]


def test_a_saturated_quad_with_a_satellite_and_cosmic_rays(tmp_path):
    cells, arrays = observed(with_sphere(quad(), -1.2 + 1.2j, 0.13, 21.8), hits=8)
    arrays["image"] = arrays["image"].clip(max=0.5 * arrays["image"].max())
    result = fit([row(tmp_path, cells, arrays)], tmp_path / "fit")
    found = result.lenses.iloc[0]
    assert_right(found)
    assert (found["n_images"], found["n_satellites"]) == (4, 1)
    assert found["gamma_err"] < 0.14
    radii = result.draws("A")["satellite1_theta_e"]
    assert abs(radii.mean() - 0.13) < 3 * radii.std() < 0.1


@pytest.mark.parametrize("dimmed", [4, pytest.param(15, marks=pytest.mark.slow)])
def test_a_faint_host_leaves_the_slope_to_its_prior(tmp_path, dimmed):
    cells, arrays = observed(with_host(quad(), -dimmed))
    found = fit([row(tmp_path, cells, arrays)], tmp_path / "fit").lenses.iloc[0]
    assert_right(found)
    assert found["gamma_err"] > 0.14
    assert found["theta_e_err"] < 0.03


def test_a_close_pair_is_told_apart_without_positions(tmp_path):
    cells, arrays = observed(quad(0.0745 + 0.0938j))
    places = np.array([complex(cells[f"x_{k}"], cells[f"y_{k}"]) for k in "abcd"])
    assert np.sort(abs(places - places[:, None]), axis=None)[4] < 0.18  # the PSF's width
    known = {name: value for name, value in cells.items() if name.startswith("true_")}
    assert_right(fit([row(tmp_path, known, arrays)], tmp_path / "fit").lenses.iloc[0])


def test_a_perturber_is_given_by_its_place_on_the_sky_and_leaves_with_the_model(tmp_path):
    lens, turn = with_sphere(quad(), 3 + 2j, 0.6), np.exp(0.7j)
    cells, arrays = observed(lens, turn=turn)
    for label in "abcd":
        along = complex(cells[f"x_{label}"], cells[f"y_{label}"]) / turn
        cells |= {f"x_{label}": along.real, f"y_{label}": along.imag}
    place = centre_of(lens.mass[-1][1])
    far = {"RA": 150 + place.real / 1800, "Dec": 60 + place.imag / 3600, "theta_e": 0.58}
    pd.DataFrame([far | {"theta_e_err": 0.03}]).to_csv(tmp_path / "far.csv", index=False)
    cells = on_sky(row(tmp_path, cells, arrays), turn, SCALE) | {
        "perturber_table": tmp_path / "far.csv"
    }
    result = fit([cells], tmp_path / "fit")
    found = result.lenses.iloc[0]
    assert_right(found)
    assert found["n_satellites"] == 0

    model = result.lenstronomy("A")
    names, keywords, grid = (model[f"kwargs_{key}"] for key in ("model", "params", "pixel_grid"))
    universe = {"z_lens": 0.5, "z_source": 2.0, "cosmo": FlatLambdaCDM(found["h0"], 0.3)}
    theirs, (images,) = LensModel(names["lens_model_list"], **universe), keywords["kwargs_ps"]
    rays = np.array(images["ra_image"]), np.array(images["dec_image"]), keywords["kwargs_lens"]
    assert np.ptp(theirs.ray_shooting(*rays), axis=1).max() < 0.01
    assert np.ptp(theirs.arrival_time(*rays)) == pytest.approx(cells["dt_d"], rel=0.06)
    flux = [part["amp"] for part in keywords["kwargs_source"]]
    assert min(flux) < 0 < max(flux)
    sky = np.tensordot(grid["transform_pix2angle"], np.indices((PIXELS, PIXELS))[::-1], 1)
    x, y = (sky[n].ravel() + grid[f"{axis}_at_xy_0"] for n, axis in enumerate(("ra", "dec")))
    source = LightModel(names["source_light_model_list"])
    host = source.surface_brightness(*theirs.ray_shooting(x, y, rays[2]), keywords["kwargs_source"])
    host = (
        fftconvolve(host.reshape(PIXELS, -1) * SCALE**2, arrays["psf"], "same")
        / arrays["psf"].sum()
    )
    bare = replace(lens, light=[sersic(40, 1.0, 1.0, 0j, 0j)])
    true = bare.observed(np.random.default_rng(1), SCALE, PIXELS, 0.14, turn)["image"]
    assert np.corrcoef(host.ravel(), true.ravel())[0, 1] > 0.95

    with pytest.raises(InputError, match="Perturbers need flexible light"):
        fit([cells], tmp_path / "other", method="neural")


@pytest.mark.slow
def test_bands_are_registered_by_the_images_and_share_one_mass(tmp_path):
    turn, (cells, arrays) = np.exp(2j), observed(quad())
    first = on_sky(row(tmp_path, cells | {"band": "red"}, arrays), 1 + 0j, SCALE)
    other = observed(quad(), scale=0.06, pixels=90, turn=turn, shift=0.12 - 0.15j)[1]
    second = on_sky(row(tmp_path, {"band": "blue"}, other), turn, 0.06)
    result = fit([second, first | {"name": "red alone"}, first], tmp_path / "fit")
    both, red = (found for _, found in result.lenses.iterrows())
    assert_right(both)
    assert both["bands"] == "red blue"
    assert both["gamma_err"] < red["gamma_err"]
    assert result.pictures("A")[1].geometry["shift"] == pytest.approx([0.12, -0.15], abs=0.005)


def test_a_psfs_error_map_follows_each_image(tmp_path):
    arrays = observed(quad())[1]
    star = 7 * arrays["psf"]
    cells = row(tmp_path, {}, arrays | {"psf": star, "psf_noise": 0.1 * star})
    (lens,) = read_image_catalogue(pd.DataFrame([cells])).lenses()
    (cutout,) = open_lens(lens, CPU).bands
    place = cutout.grid.new_tensor([0.31 - 0.52j])
    image = 3 * cutout.camera.stars(place[None])[0, 0]
    errors = cutout.psf_variance(place, image.new_tensor([3.0])).sqrt()
    assert errors.numpy() == pytest.approx(0.1 * image.numpy(), abs=1e-5)
    fits.writeto(cells["psf_noise"], star[2:], overwrite=True)
    with pytest.raises(InputError, match="has the shape"):
        open_lens(lens, CPU)
