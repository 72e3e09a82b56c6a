"""One bright quad, saved in the ways that users save cutouts."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.io import fits
from astropy.wcs import WCS

import sbi_lens
from sbi_lens import InputError
from sbi_lens.analyses.images import lens_job
from sbi_lens.io.cutouts import open_lens
from sbi_lens.io.image_catalogue import read_image_catalogue
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.simulator import simulate_rows

QUICK = sbi_lens.ImageConfig(sampling={"effective_draws": 80})
SERSIC = sbi_lens.ImageConfig(sampling=QUICK.sampling, prior={"light": 0.0})
SCENE = {
    "theta_e": 0.9,
    "gamma": 2.05,
    "mass_shape": {"axis_ratio": {"uniform": (0.65, 0.7)}},
    "source": {"uniform": (0.02, 0.04)},
    "host_mag": 21.0,
    "quasar_mag": 21.5,
}


class Lens:
    def __init__(self, park, **scene):
        instrument = {"pixels": (44, 47), "seeing": 0.143}
        config = sbi_lens.ImageConfig(
            prior=park.prior.model_dump() | SCENE | scene,
            instrument=instrument,
            survey={"kappa_ext_err": 0, "z_lens": 0.6, "z_source": 1.8},
        )
        mocks = simulate_rows(config.simulator("survey"), 3, 0, 1)
        self.truth = {name: values[0].numpy() for name, values in mocks.items()}
        self.arrays = {k: v[0].numpy() for k, v in config.instrument.observe(mocks).items()}
        self.arrays["psf"] = config.simulator("survey").psf_in(0.143).kernel.numpy()

    def row(self, folder, name, order=(0, 1, 2, 3), header=None, **arrays):
        row = {"name": name, "z_lens": 0.6, "z_source": 1.8, "kappa_ext_err": 0}
        row |= {} if header else {"pixel_scale": 0.08, "zero_point": 25.9463}
        for part, pixels in (self.arrays | arrays).items():
            row[part] = str(folder / f"{len(list(folder.iterdir()))}.fits")
            fits.writeto(row[part], pixels, header if part == "image" else None)
        for label, image in zip("abcd", order, strict=False):
            row |= {f"{k}_{label}": round(float(self.truth[k][image]), 1) for k in "xy"}
            if label != "a":
                delay = self.truth["true_dt"][image] - self.truth["true_dt"][order[0]]
                row |= {f"dt_{label}": delay, f"dt_{label}_err": 0.1}
        return row


def header_for(columns_per_step):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval = ["RA---TAN", "DEC--TAN"], [150, 60]
    wcs.wcs.cd = 0.08 / 3600 * np.array(columns_per_step)
    return fits.Header([*wcs.to_header().cards, ("MAGZP", 25.9463)])


def fit(rows, out, **options):
    return sbi_lens.fit_images(
        pd.DataFrame(rows), out=out, **{"config": QUICK, "workers": 0} | options
    )


def untimed(result):
    return result.lenses.drop(columns="seconds")


@pytest.fixture(scope="module")
def lens(park):
    return Lens(park)


def test_delays_with_a_covariance_give_one_distance_from_any_image(lens, tmp_path):
    """Independent errors against image A are correlated ones against any other."""
    plain = lens.row(tmp_path, "from A") | {f"dt_{k}_err": 0.4 + n for n, k in enumerate("bcd")}
    to_b = np.array([[-1, 0, 0], [-1, 1, 0], [-1, 0, 1]])
    np.savetxt(tmp_path / "delays.txt", to_b @ np.diag([0.4, 1.4, 2.4]) ** 2 @ to_b.T)
    delays = to_b @ [plain[f"dt_{k}"] for k in "bcd"]
    turned = {k: v for k, v in plain.items() if not k.startswith("dt_")} | {"dt_b": 0.0}
    turned |= dict(zip(("dt_a", "dt_c", "dt_d"), delays, strict=True))
    turned |= {"name": "from B", "dt_covariance": tmp_path / "delays.txt"}
    result = fit([plain, turned], tmp_path / "fit", config=SERSIC)
    for name in ("ddt_model", "ddt_model_err"):
        first, second = (np.median(result.draws(row)[name]) for row in (0, 1))
        assert second == pytest.approx(first, rel=0.003)
    with pytest.raises(InputError, match="on its diagonal"):
        fit([turned | {"dt_c_err": 5.0}], tmp_path / "other")


def test_cosmic_rays_on_the_ring_cost_a_quasar_nothing(lens, tmp_path):
    struck, noise = lens.arrays["image"].copy(), lens.arrays["noise"]
    for row, column in ((21, 12), (10, 23), (21, 33), (31, 22), (18, 20)):
        struck[row, column : column + 3] += 12 * noise[row, column]
    rows = [lens.row(tmp_path, "clean"), lens.row(tmp_path, "struck", image=struck)]
    clean, found = fit(rows, tmp_path / "fit").lenses.itertuples()
    assert found.status == "ok"
    assert found.chi2 == pytest.approx(clean.chi2, abs=0.08)
    assert found.gamma == pytest.approx(clean.gamma, abs=0.7 * clean.gamma_err)


def test_radial_bins_stay_with_a_fitted_lens(lens, tmp_path):
    bins = {"sigma_v": [250, 235], "sigma_v_err": 8, "sigma_v_seeing": 0.2}
    bins |= {"aperture_inner_radius": [0, 0.5], "aperture_radius": [0.5, 1.2]}
    pd.DataFrame(bins).to_csv(tmp_path / "bins.csv", index=False)
    result = fit(
        [lens.row(tmp_path, "A") | {"kinematics": tmp_path / "bins.csv"}],
        tmp_path / "fit",
        config=SERSIC,
    )
    (kept,) = sbi_lens.load_result(result.path).constraints()
    assert kept.kinematics.sigma_v.tolist() == [250, 235]
    assert [aperture.hole for aperture in kept.kinematics.apertures] == [0, 1]
    assert "mu_lambda" in result.parameters


def test_however_a_lens_is_saved_it_gives_the_same_model(lens, tmp_path):
    spoiled, mask = lens.arrays["image"].copy(), np.ones((44, 47))
    spoiled[20, 30], spoiled[5:9, 5:9], mask[5:9, 5:9] = np.nan, 50, 0
    mirrored = {name: pixels[:, ::-1] for name, pixels in lens.arrays.items()}
    rolled = {name: np.rot90(pixels) for name, pixels in lens.arrays.items()}
    rows = [
        lens.row(tmp_path, "<b>plain</b>"),
        lens.row(
            tmp_path,
            "relabelled",
            (2, 0, 3, 1),
            psf=np.pad(9 * lens.arrays["psf"], ((5, 0), (0, 2))),
        ),
        lens.row(tmp_path, "convergence", image=spoiled, mask=mask) | {"kappa_ext": 0.05},
        lens.row(tmp_path, "east left", (), header_for([[-1, 0], [0, 1]]), **mirrored),
        lens.row(tmp_path, "rolled", (), header_for([[0, -1], [1, 0]]), **rolled),
    ]
    result = fit(rows, tmp_path / "fit", config=None)
    lenses = result.lenses
    assert (lenses["status"] == "ok").all()
    assert (lenses["n_images"] == 4).all()
    assert (lenses["light"] == "sersic").all()  # which is all that these galaxies need
    for name in ("theta_e", "gamma", "e1", "e2", "gamma1", "gamma2", "center_x", "center_y"):
        sigma = lenses[f"{name}_err"][0]
        assert abs(lenses[name][0] - lens.truth[f"true_{name}"]) < 3 * sigma
        assert (lenses[name] - lenses[name][0]).abs().max() < 0.5 * sigma
    h0, sigma = lenses["h0"], lenses["h0_err"][0]
    assert abs(h0[0] - 70) < 2.5 * sigma < 7
    assert [h0[1], h0[2] / 0.95] == pytest.approx([h0[0]] * 2, abs=0.4 * sigma)
    assert lenses["ddt"][3:].isna().all()
    page = (tmp_path / "fit/report.html").read_text()
    assert "&lt;b&gt;plain" in page
    assert page.count("data:image/webp") == 5

    pytest.importorskip("lenstronomy")
    from lenstronomy.Util.class_creator import create_im_sim

    model, psf = sbi_lens.load_result(tmp_path / "fit").lenstronomy("rolled"), rolled["psf"]
    grid, rolled = model["kwargs_pixel_grid"], {k: v[:44] for k, v in rolled.items()}  # square
    data = grid | {"image_data": rolled["image"], "noise_map": rolled["noise"]}
    data["transform_pix2angle"] = np.array(grid["transform_pix2angle"])
    band = [data, {"psf_type": "PIXEL", "kernel_point_source": psf}, {}]
    camera = create_im_sim([band], "single-band", model["kwargs_model"])
    theirs = camera.image(**model["kwargs_params"]) + model["sky_level"]
    assert np.median(abs(theirs - rolled["image"]) / rolled["noise"]) < 1.2
    assert theirs.sum() == pytest.approx(rolled["image"].sum(), rel=0.01)


def test_each_bad_lens_gets_a_status_and_stops_no_other(lens, park, tmp_path):
    good, noise = lens.row(tmp_path, "good"), lens.arrays["noise"]
    blank = noise.min() * np.random.default_rng(0).normal(size=noise.shape)
    rows = {
        "no quasar images": lens.row(tmp_path, "blank", image=blank, noise=0 * noise + noise.min()),
        "no data": lens.row(tmp_path, "empty", image=np.nan * noise),
        "unreadable": good | {"name": "lost", "image": "nowhere.fits"},
        "cutout too small": Lens(park, theta_e=3.0, host_mag=24.0).row(tmp_path, "large", ()),
        "ok": good,
        "delays disagree": good | {"name": "swapped", "dt_b": good["dt_d"], "dt_d": good["dt_b"]},
        "outside the prior": good | {f"dt_{k}": -good[f"dt_{k}"] for k in "bcd"} | {"name": "back"},
        "positions disagree": good | {"name": "misplaced", "x_b": 0.1, "y_b": 0.1},
    }
    result = fit(list(rows.values()), tmp_path / "fit")
    lenses = pd.read_csv(tmp_path / "fit/lenses.csv")
    assert lenses["name"].tolist() == [row["name"] for row in rows.values()]
    assert [
        status[: len(start)] for start, status in zip(rows, lenses["status"], strict=True)
    ] == list(rows)
    assert result.parameters["h0"]["median"] == pytest.approx(
        lenses["h0"].dropna().item(), abs=0.08 * result.posterior.sigma("h0")
    )
    assert "7 of 8 lenses are not ok" in result.warnings[0]


def test_a_wrong_model_and_a_narrow_prior_are_flagged(lens, park, tmp_path):
    rows, columns = np.indices((44, 47))
    clump = 0.4 * np.exp(-((rows - 12) ** 2 + (columns - 14) ** 2) / 18)
    row = lens.row(tmp_path, "clump", image=lens.arrays["image"] + clump)
    found = fit([row], tmp_path / "a", config=SERSIC)
    assert found.lenses["status"][0].startswith("poor fit")
    assert json.loads((tmp_path / "a/summary.json").read_text())["parameters"] == {}
    assert not sbi_lens.load_result(tmp_path / "a").posterior.draws

    narrow = sbi_lens.ImageConfig(prior={"theta_e": {"uniform": (1.0, 2.0)}})
    found = fit([lens.row(tmp_path, "small")], tmp_path / "b", config=narrow)
    assert found.lenses["status"][0].startswith("outside the prior: theta_e = 0.")


@pytest.mark.slow
def test_a_stopped_fit_resumes_and_the_order_of_lenses_changes_nothing(park, tmp_path, monkeypatch):
    store = sbi_lens.simulate(park, 4, out=tmp_path / "mocks").path
    whole = sbi_lens.fit_images(store, out=tmp_path / "whole", config=park)
    opened, original = [], lens_job.open_lens

    def stopping(row, device):
        opened.append(row["row"])
        if len(opened) == 3:
            raise KeyboardInterrupt
        return original(row, device)

    monkeypatch.setattr(lens_job, "open_lens", stopping)
    with pytest.raises(KeyboardInterrupt):
        sbi_lens.fit_images(store, out=tmp_path / "stopped", config=park)
    with pytest.raises(InputError, match="other settings"):
        sbi_lens.fit_images(store, out=tmp_path / "stopped", config=park, seed=5)
    resumed = sbi_lens.fit_images(store, out=tmp_path / "stopped", config=park)
    assert opened == [0, 1, 2, 2, 3]
    pd.testing.assert_frame_equal(untimed(resumed), untimed(whole))

    monkeypatch.undo()
    spread = sbi_lens.fit_images(store, out=tmp_path / "spread", config=park, workers=2)
    pd.testing.assert_frame_equal(untimed(spread), untimed(whole), rtol=0.02, atol=1e-3)

    shutil.copytree(whole.path, tmp_path / "copy")
    once = sbi_lens.fit_h0(whole, out=tmp_path / "once", config=park)
    twice = sbi_lens.fit_h0(whole, tmp_path / "copy", out=tmp_path / "twice", config=park)
    assert once.parameters == whole.parameters
    assert once.posterior.sigma("h0") / twice.posterior.sigma("h0") == pytest.approx(
        2**0.5, rel=0.05
    )
    assert "names repeat" in twice.warnings[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dt_b_err": np.nan}, "row 1 .*column dt_b_err: the value is missing"),
        ({"y_c": np.nan}, "column y_c: the value is missing"),
        ({"z_source": 0.3}, "not behind the lens"),
        ({"pixel_scale": 80}, "column pixel_scale: 80 is outside"),
        ({"pixel_scale": np.nan}, "row 1 .*gives no pixel_scale"),
        ({"psf": ""}, "column psf: the value is missing"),
        ({"noise": __file__}, "row 1 .*cannot be read as a FITS image"),
    ],
)
def test_mistakes_are_named(lens, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        fit([lens.row(tmp_path, "A") | change], tmp_path / "fit")


def test_info_reads_a_catalogue_and_opens_its_files(lens, tmp_path):
    row = lens.row(tmp_path, "A")
    assert sbi_lens.info(pd.DataFrame([row])).content["dt_b_err"] == [0.1]
    with pytest.raises(InputError, match="has the shape"):
        sbi_lens.info(pd.DataFrame([row | {"noise": row["psf"]}]))


def test_counts_variances_and_weights_are_caught(lens, tmp_path):
    image, noise = lens.arrays["image"], lens.arrays["noise"]
    counted = fits.Header({"BUNIT": "ELECTRONS", "EXPTIME": 20.0, "PIXSCALE": 0.08})
    counted.update(PHOTFLAM=1.9275e-20, PHOTPLAM=15369.0)
    short = lens.row(tmp_path, "A", header=counted, image=20 * image, noise=20 * noise)
    for message, row in (
        ("looks like counts", lens.row(tmp_path, "A", image=2700 * image, noise=2700 * noise)),
        ("looks like counts", short | {"zero_point": 25.9463}),
        ("no weight map", lens.row(tmp_path, "A", noise=noise**-2)),
        ("not as a variance", lens.row(tmp_path, "A", noise=noise**2)),
    ):
        with pytest.raises(InputError, match=message):
            sbi_lens.info(pd.DataFrame([row]))
    assert cutout_of(short).zero_point == pytest.approx(25.9463 + 2.5 * np.log10(20), abs=0.002)


def cutout_of(row):
    return open_lens(read_image_catalogue(pd.DataFrame([row])).lenses()[0], CPU).bands[0]


def test_one_file_of_several_images_in_physical_units(lens, tmp_path):
    gain = ((25.9463 * units.ABmag).to("MJy") / (0.08 * units.arcsec) ** 2).to("MJy/sr").value
    header = fits.Header({"BUNIT": "MJy/sr", "PIXSCALE": 0.08})
    parts = {"SCI": gain * lens.arrays["image"], "ERR": gain * lens.arrays["noise"]}
    parts |= {"DQ": np.eye(44, 47, dtype=np.int16), "PSF": lens.arrays["psf"]}
    hdus = [fits.ImageHDU(pixels, header, name) for name, pixels in parts.items()]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / "all.fits")
    cutout = cutout_of(dict.fromkeys(("image", "noise", "mask", "psf"), str(tmp_path / "all.fits")))
    assert cutout.zero_point == pytest.approx(25.9463 + 2.5 * np.log10(gain), abs=0.001)
    assert cutout.good.sum() == 40 * 43 - 40
    assert cutout.noise[9, 5] == pytest.approx(parts["ERR"][9, 5])


@pytest.mark.parametrize(("part", "side"), [("image", 2049), ("psf", 1025)])
def test_arrays_past_the_limits_are_refused(lens, tmp_path, part, side):
    row = lens.row(tmp_path, "A", **{part: np.ones((side, 2), "f4")})
    with pytest.raises(InputError, match=f"at most {side - 1} pixels"):
        sbi_lens.info(pd.DataFrame([row]))
