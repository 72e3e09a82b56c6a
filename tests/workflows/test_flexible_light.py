"""Galaxy lenses that lenstronomy draws with clumpy sources, fitted from FITS files by default."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from fits_cutouts import on_sky, save_files
from PIL import Image

import sbi_lens
from sbi_lens import InputError
from sbi_lens.imaging.fit.likelihood import ImageLikelihood

pytest.importorskip("lenstronomy")
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from realistic_arcs import ZERO_POINT, Lens, sersic, shine
from scipy.signal import fftconvolve

SCALE, PIXELS = 0.08, 70


def ring(neighbours=0, offset=0.2 + 0.1j, clumps=(0.3, 0.1 + 0.2j)):
    lens = Lens.drawn(np.random.default_rng(5), theta_e=1.1)
    centre = complex(lens.mass[0][1]["center_x"], lens.mass[0][1]["center_y"])
    source = [sersic(23.3, 0.12, 1.0, 0.1j, centre + offset)]
    source += [sersic(25.5, 0.03, 0.7, 0j, centre + place) for place in clumps]
    others = [sersic(22.5, 0.15, 1.5, 0.1 + 0j, centre + place) for place in (2.2j, 2.3 - 0.4j)]
    return Lens(lens.mass, lens.light + others[:neighbours], source)


def seen(lens, seed=0, scale=SCALE, pixels=PIXELS, **options):
    return lens.observed(np.random.default_rng(seed), scale, pixels, 0.1, **options)


def row(folder, name, arrays, **cells):
    files = save_files(folder, len(list(folder.iterdir())), **arrays)
    return {"name": name, "pixel_scale": SCALE, "zero_point": ZERO_POINT} | files | cells


def fit(rows, out, **options):
    return sbi_lens.fit_images(pd.DataFrame(rows), out=out, workers=0, **options)


def assert_right(found, lens):
    own = lens.mass[0][1]
    assert found["status"] == "ok"
    assert found["theta_e_err"] < 0.03
    for name, key in (("theta_e", "theta_E"), ("gamma", "gamma"), ("e1", "e1"), ("e2", "e2")):
        assert abs(found[name] - own[key]) < 2.5 * found[f"{name}_err"]


def test_neighbours_hits_sky_masks_and_a_wrong_noise_map_do_no_harm(tmp_path):
    lens, plain = ring(), seen(ring())
    radius = SCALE * np.hypot(*(np.indices((PIXELS, PIXELS)) - PIXELS / 2))
    crowded = seen(ring(neighbours=2), hits=12)
    crowded["image"][[30, 38, 22], [36, 31, 40]] = 0
    rows = [
        row(tmp_path, "plain", plain),
        row(tmp_path, "crowded", crowded),
        row(tmp_path, "circle", plain | {"mask": (radius < 2) * 1}),
        row(tmp_path, "sky", plain | {"image": plain["image"] + 30 * plain["noise"].min()}),
        row(tmp_path, "wrong map", plain | {"noise": plain["noise"] / 3}, theta_e_guess=2.0),
    ]
    lenses = fit(rows, tmp_path / "fit").lenses.set_index("name")
    for _, found in lenses.iterrows():
        assert_right(found, lens)
    assert lenses["noise_scale"].tolist() == pytest.approx([1, 1, 1, 1, 3], rel=0.15)
    assert lenses["noise_correlation"].tolist() == pytest.approx([0.53] * 5, abs=0.1)
    assert lenses["gamma_err"].tolist() == pytest.approx(
        [lenses["gamma_err"]["plain"]] * 5, rel=0.3
    )
    assert lenses["n_neighbours"]["crowded"] >= 2
    assert (lenses["n_satellites"] == 0).all()
    flux = sum(LightModel(["SERSIC_ELLIPSE"] * 2).total_flux(lens.light))
    for name in ("plain", "sky"):
        miss = lenses["magnitude"][name] - (ZERO_POINT - 2.5 * np.log10(flux))
        assert abs(miss) < 2 * lenses["magnitude_err"][name]


def with_satellite(lens):
    place = complex(lens.mass[0][1]["center_x"], lens.mass[0][1]["center_y"]) - 1.1 + 1.1j
    lens.mass.append(("SIS", {"theta_E": 0.15, "center_x": place.real, "center_y": place.imag}))
    lens.light.append(sersic(21.3, 0.15, 2.0, 0j, place))
    return lens


def test_a_satellite_that_the_arcs_cannot_weigh_is_within_the_errors(tmp_path):
    found = fit([row(tmp_path, "A", seen(with_satellite(ring())))], tmp_path / "fit").lenses.iloc[0]
    assert found["status"] == "ok"
    assert abs(found["theta_e"] - 1.1) < 2.5 * found["theta_e_err"] < 0.1


def test_a_satellite_beside_a_full_ring_is_given_its_mass(tmp_path):
    lens = with_satellite(ring(offset=0.1 + 0.05j, clumps=(0.2, 0.03 + 0.13j)))
    result = fit([row(tmp_path, "A", seen(lens))], tmp_path / "fit")
    assert_right(result.lenses.iloc[0], lens)
    assert result.lenses["n_satellites"][0] == 1
    radii = result.draws("A")["satellite1_theta_e"]
    assert abs(radii.mean() - 0.15) < 3 * radii.std() < 0.15
    assert result.lenstronomy("A")["kwargs_model"]["lens_model_list"][-1] == "SIS"


def test_what_is_no_lens_is_flagged_and_shows_no_errors(tmp_path, monkeypatch):
    calls, solve = [], ImageLikelihood.solve
    monkeypatch.setattr(ImageLikelihood, "solve", lambda *given: calls.append(1) or solve(*given))
    dark = [sersic(40, 0.1, 1.0, 0j, 0j)]
    bare, beside = (replace(ring(neighbours), source=dark) for neighbours in (0, 1))
    blank = seen(bare) | {"image": 0.004 * np.random.default_rng(0).normal(size=(PIXELS, PIXELS))}
    arrays = {"bare": seen(bare), "neighbour": seen(beside), "blank": blank}
    result = fit([row(tmp_path, name, each) for name, each in arrays.items()], tmp_path / "fit")
    assert result.lenses["status"].str.match("no arcs found|no counter-image").all()
    assert result.lenses.filter(regex="^(theta_e|gamma|q|e1)_err").isna().all(axis=None)
    assert len(calls) < 3 * 1000
    with pytest.raises(InputError, match="has no draws: no arcs"):
        result.draws("bare")
    assert (tmp_path / "fit/report.html").read_text().count("data:image/webp") == 3


def test_bands_are_registered_and_share_one_mass(tmp_path):
    lens, turn = ring(), np.exp(2j)
    blue = replace(lens, light=[part | {"amp": part["amp"] / 10} for part in lens.light])
    first = on_sky(row(tmp_path, "A", seen(lens), band="red", z_lens=0.3), 1 + 0j, SCALE)
    arrays = seen(blue, 1, 0.06, 90, turn=turn, shift=0.12 - 0.15j)  # which its WCS does not know
    second = on_sky(row(tmp_path, "A", arrays, band="blue"), turn, 0.06)
    result = fit([second, first | {"name": "red alone"}, first], tmp_path / "fit")
    both, red = (found for _, found in result.lenses.iterrows())
    assert result.lenses["bands"].tolist() == ["red blue", "red"]
    assert not [warning for warning in result.warnings if "repeat" in warning]
    assert_right(both, lens)
    assert both["z_lens"] == 0.3
    assert both["gamma_err"] < red["gamma_err"]
    assert both["chi2"] < 1.1
    peaks = []
    for band in result.pictures("A"):
        (rows, columns), light = np.indices(band["lens"].shape), band["lens"].clip(0) ** 3
        offsets = [np.average(at - at.mean(), weights=light) for at in (columns, rows)]
        peaks.append(band.middle + np.dot(offsets, band.steps))
    assert abs(peaks[0] - peaks[1]) < 0.02

    with pytest.raises(InputError, match=r"column z_lens: .* differs from another band"):
        sbi_lens.info(pd.DataFrame([first, second | {"z_lens": 0.4}]))
    with pytest.raises(InputError, match="already has a band"):
        sbi_lens.info(pd.DataFrame([first, first]))
    assert "names repeat" in sbi_lens.info(pd.DataFrame([first, first]).drop(columns="band")).text


def test_the_model_leaves_as_lenstronomy_keywords_fits_files_and_a_picture(tmp_path):
    lens, turn = ring(), np.exp(0.7j)
    arrays = {name: pixels[:, ::-1] for name, pixels in seen(lens, turn=turn).items()}
    cells = on_sky(row(tmp_path, "../=A", arrays), turn, SCALE)
    for key in ("PC1_1", "PC2_1"):  # mirrored, as the sky is seen
        fits.setval(cells["image"], key, value=-fits.getval(cells["image"], key))
    result = fit([cells], tmp_path / "fit")
    assert_right(result.lenses.iloc[0], lens)

    (file,) = sbi_lens.export(result.path, format="fits", out=tmp_path / "files").files
    assert file == tmp_path / "files/_A.fits"
    hdus = fits.open(file)
    place = WCS(hdus["ARCS"].header).pixel_to_world(*np.indices(hdus["ARCS"].shape)[::-1])
    columns, rows = np.rint(WCS(fits.getheader(cells["image"])).world_to_pixel(place)).astype(int)
    used, noise = np.isfinite(hdus["DATA"].data), arrays["noise"][rows, columns]
    assert hdus["DATA"].data[used] == pytest.approx(arrays["image"][rows, columns][used], abs=1e-5)
    left = hdus["DATA"].data - hdus["LENS_LIGHT"].data - hdus["ARCS"].data
    assert 1.48 * np.nanmedian(abs(left / noise)) < 1.1
    true_flux = sum(LightModel(["SERSIC_ELLIPSE"] * 3).total_flux(lens.source))
    assert hdus["SOURCE"].data.sum() == pytest.approx(true_flux, rel=0.4)

    model = result.lenstronomy(0)
    names, keywords, grid = (model[f"kwargs_{key}"] for key in ("model", "params", "pixel_grid"))
    sky = np.tensordot(grid["transform_pix2angle"], np.indices((PIXELS, PIXELS))[::-1], 1)
    x, y = (sky[n].ravel() + grid[f"{axis}_at_xy_0"] for n, axis in enumerate(("ra", "dec")))
    bent = LensModel(names["lens_model_list"]).ray_shooting(x, y, keywords["kwargs_lens"])
    source = LightModel(names["source_light_model_list"])
    light = source.surface_brightness(*bent, keywords["kwargs_source"]).reshape(PIXELS, -1)
    theirs = fftconvolve(light * SCALE**2, arrays["psf"] / arrays["psf"].sum(), "same")
    assert abs(theirs[rows, columns] - hdus["ARCS"].data).max() < 0.1 * theirs.max()
    galaxy = LightModel(names["lens_light_model_list"])
    ratio = galaxy.surface_brightness(x, y, keywords["kwargs_lens_light"]) / shine(lens.light, x, y)
    assert ratio[abs(np.hypot(x, y) - 0.6) < 0.1] == pytest.approx(1, abs=0.15)

    (picture,) = sbi_lens.export(result, format="png", out=tmp_path / "files").files
    width, height = Image.open(picture).size
    assert width == 5 * height
    with pytest.raises(InputError, match="exists"):
        sbi_lens.export(result, format="png", out=tmp_path / "files")


def test_a_config_sets_the_prior_and_sersic_keys_select_sersic_light(write_cutouts, tmp_path):
    rows = [row(tmp_path, "A", seen(ring()))]
    held = fit(rows, tmp_path / "held", config=sbi_lens.ImageConfig(prior={"gamma": 2.0})).lenses
    assert held.loc[0, ["status", "gamma", "gamma_err"]].tolist() == ["ok", 2.0, 0.0]
    narrow = sbi_lens.ImageConfig(prior={"theta_e": {"uniform": (1.4, 2.0)}})
    status = fit(rows, tmp_path / "narrow", config=narrow).lenses["status"][0]
    assert status.startswith("outside the prior: theta_e = 1.1")

    simple = sbi_lens.ImageConfig(prior={"light_index": {"uniform": (1.0, 8.0)}})
    result = fit(write_cutouts("galaxies", 1, tmp_path), tmp_path / "sersic", config=simple)
    assert result.summary["settings"]["light"] == "sersic"
    assert "host_index" in result.draws(0)
