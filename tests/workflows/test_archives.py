"""One image, laid out as each archive delivers it, and the catalogue's own columns."""

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from scipy.ndimage import gaussian_filter

import sbi_lens
from sbi_lens import InputError
from sbi_lens.io.cutouts import open_lens
from sbi_lens.io.image_catalogue import read_image_catalogue
from sbi_lens.runtime.devices import CPU

RADIUS = np.hypot(*(np.indices((60, 60)) - 30))
LIGHT = 5 / (1 + (RADIUS / 2) ** 2)
SIGMA = np.sqrt(0.01**2 + LIGHT / 2000)
IMAGE = LIGHT + SIGMA * np.random.default_rng(0).normal(size=LIGHT.shape)
INNER = np.s_[2:-2, 2:-2]


def star(sigma, fine=1, squash=1.0):
    along = (np.arange(21 * fine) - (21 * fine - 1) / 2) / fine
    return np.exp(-0.5 * (along**2 + (along[:, None] / squash) ** 2) / sigma**2)


def sky(matrix, scale=0.1):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval = ["RA---TAN", "DEC--TAN"], [150, 2]
    wcs.wcs.cd = scale / 3600 * np.array(matrix)
    return dict(wcs.to_header())


@pytest.fixture
def save(tmp_path):
    """Each extension is pixels, or pixels and cards. PRIMARY names the first."""

    def write(name, cards=(), **extensions):
        hdus = fits.HDUList([fits.PrimaryHDU()])
        hdus[0].header.update(cards)
        for label, content in extensions.items():
            pixels, own = content if isinstance(content, tuple) else (content, {})
            if label == "PRIMARY":
                hdus[0].data = pixels
            else:
                hdus.append(fits.ImageHDU(pixels, name=label.strip("_")))
            hdus[-1].header.update(own)
        hdus.writeto(tmp_path / name, overwrite=True)
        return str(tmp_path / name)

    return write


@pytest.fixture
def plain(save):
    image = save("image.fits", {"PIXSCALE": 0.1, "MAGZP": 26.0}, PRIMARY=IMAGE)
    psf = save("psf.fits", PRIMARY=star(1.0))
    return {"image": image, "noise": save("noise.fits", PRIMARY=SIGMA), "psf": psf}


def opened(**cells):
    return open_lens(read_image_catalogue(pd.DataFrame([cells])).lenses()[0], CPU).bands[0]


def assert_same(cutout, zero_point, gain=1.0, rel=1e-4):
    gain *= cutout.origin.gain
    assert cutout.zero_point - 2.5 * np.log10(cutout.origin.gain) == pytest.approx(
        zero_point, abs=0.002
    )
    assert cutout.pixel_scale == pytest.approx(0.1)
    good = cutout.good.numpy()
    assert good.mean() > 0.8
    assert cutout.image.numpy()[good] == pytest.approx(gain * IMAGE[good], rel=1e-4)
    assert cutout.noise.numpy()[good] == pytest.approx(gain * SIGMA[good], rel=rel)


@pytest.mark.parametrize("weights", [SIGMA**-2, 0 * SIGMA + 1e4, 0 * SIGMA + 7.0])
def test_hst_weights_with_or_without_photon_noise_and_of_any_scale(save, plain, weights):
    cards = {"BUNIT": "ELECTRONS/S", "PHOTFLAM": 1.9275e-20, "PHOTPLAM": 15369.0}
    cards |= sky([[-1, 0], [0, 1]]) | {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 0.01, "B_0_2": 0.02}
    planes = {"SCI": (IMAGE, cards), "WHT": weights, "CTX": np.ones((60, 60), "i4")}
    cutout = opened(image=save("drz.fits", {"EXPTIME": 2000.0}, **planes), psf=plain["psf"])
    assert_same(cutout, 25.9463, rel=0.3)
    assert cutout.origin.noise_kind == "weight"


@pytest.mark.parametrize("unit", ["MJy/sr", "MJY/SR", "MJy / sr", "mjy/sr", "MJy sr-1"])
def test_jwst_with_a_psf_from_stpsf(save, unit):
    cards = {"BUNIT": unit, "PIXSCALE": 0.1}
    image = save("i2d.fits", SCI=(IMAGE, cards), ERR=SIGMA, WHT=0 * SIGMA + 3, VAR_POISSON=SIGMA)
    fine, coarse = (star(0.8, 4), {"PIXELSCL": 0.025, "OVERSAMP": 4}), (star(3), {"PIXELSCL": 0.1})
    psf = save(
        "stpsf.fits", PRIMARY=(star(3), {"EXTNAME": "OVERSAMP"}), DET_SAMP=coarse, OVERDIST=fine
    )
    cutout = opened(image=image, psf=psf)
    assert_same(cutout, 8.9 - 2.5 * np.log10(1e6 * (0.1 / 206264.8) ** 2))
    assert cutout.psf.supersampling == 2
    assert cutout.psf.core_sigma == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize(
    ("unit", "gain", "zero_point"),
    [("Jy", 1e-7, 8.9), ("nJy", 100, 31.4), ("UJY", 0.1, 23.9), ("nanomaggies", 0.03, 22.5)],
)
def test_physical_units(save, plain, unit, gain, zero_point):
    image = save("a.fits", {"PIXSCALE": 0.1}, SCI=(gain * IMAGE, {"BUNIT": unit}), ERR=gain * SIGMA)
    assert_same(opened(image=image, psf=plain["psf"]), zero_point, gain)


def test_euclid_named_alone_gives_its_sharpest_band(save):
    planes = {}
    for band, kind, width in (("DES_G", "BGSUB", 4), ("VIS", "FLUX", 0.8), ("NIR_Y", "FLUX", 2)):
        cards = sky([[-1, 0], [0, 1]]) | {"MAGZERO": 24.6 + width}
        planes |= {
            f"{band}_{kind}": (IMAGE, cards),
            f"{band}_PSF": star(width),
            f"{band}_RMS": SIGMA,
        }
    file = save("euclid.fits", **planes)
    assert_same(opened(image=file), 25.4)
    for cells in ({"image": file, "name": "A", "band": "y"}, {"image": f"{file}[NIR_Y_FLUX]"}):
        assert_same(cutout := opened(**cells), 26.6)
        assert cutout.psf.kernel.numpy() == pytest.approx(star(2) / star(2).sum(), abs=1e-6)
    found = sbi_lens.info({"image": [file]})
    assert found.content["cutouts"][0]["other_bands"] == "DES_G NIR_Y"
    assert found.text.split()[-9:] == [
        "60",
        "x",
        "60",
        "0.1",
        "25.4",
        "sigma",
        "0.8711",
        "DES_G",
        "NIR_Y",
    ]
    with pytest.raises(InputError, match=r"no image for band K\. It has DES_G, VIS, NIR_Y"):
        opened(image=file, name="A", band="K")


@pytest.mark.parametrize("planes", [{}, {"MP_CR": 3, "HIERARCH MP_DETECTED": 5, "MP_SAT": 1}])
def test_rubin_masks_bad_bits_and_not_detections(save, plain, planes):
    bits = 32 * (RADIUS < 18).astype("i4")
    bits[28, 33] += 8
    bits[10, 10] += 2
    cards = {"PIXSCALE": 0.1, "FLUXMAG0": 10**10.8}
    file = save("coadd.fits", cards, IMAGE=IMAGE, MASK=(bits, planes), VARIANCE=SIGMA**2)
    assert_same(cutout := opened(image=file, psf=plain["psf"]), 27.0)
    assert (~cutout.good[INNER]).nonzero().tolist() == [[8, 8], [26, 31]]


def test_a_legacy_survey_cube(save, plain):
    cards = {"SURVEY": "LS", "BANDS": "grz", "IMAGETYP": "IMAGE"} | sky([[-1, 0], [0, 1]])
    cube = 0.03 * np.stack([gaussian_filter(IMAGE, 2), IMAGE, gaussian_filter(IMAGE, 1)])
    weights = np.stack([(0.03 * SIGMA) ** -2] * 3), {"IMAGETYP": "INVVAR"}
    file = save("cutout.fits", cards, PRIMARY=cube, _=weights)
    assert_same(cutout := opened(image=file, psf=plain["psf"]), 22.5, 0.03)
    assert (cutout.origin.band, cutout.origin.other_bands) == ("r", ("g", "z"))


def test_variances_and_weights_are_known_by_name_unit_or_column(save, plain):
    image = save("njy.fits", {"PIXSCALE": 0.1, "BUNIT": "nJy"}, PRIMARY=100 * IMAGE)
    squared = save("plane.fits", {"BUNIT": "nJy2"}, PRIMARY=(100 * SIGMA) ** 2)
    assert_same(opened(**plain | {"image": image, "noise": squared}), 31.4, 100)
    assert_same(opened(**plain | {"noise": save("lens_var.fits", PRIMARY=SIGMA**2)}), 26)
    unnamed = save("map.fits", PRIMARY=SIGMA**-2)
    assert_same(opened(**plain | {"noise": unnamed}, noise_kind="Weight"), 26)
    with pytest.raises(InputError, match="column noise: the value is missing"):
        opened(image=plain["image"], psf=plain["psf"])


def test_a_mask_that_could_mean_either_is_refused_until_the_catalogue_says(save, plain):
    marked = (RADIUS < 14).astype("u1")
    marked[5, 50] = marked[50, 7] = 1
    cells = plain | {"mask": save("mask.fits", PRIMARY=marked)}
    with pytest.raises(InputError, match="mask_marks"):
        opened(**cells)
    assert (opened(**cells, mask_marks="bad").good.numpy() == (marked == 0))[INNER].all()
    flags = plain | {"mask": save("flags.fits", DQ=marked)}
    assert (opened(**flags).good.numpy() == (marked == 0))[INNER].all()


def test_a_psfs_oversamp_card_and_its_turn_are_honoured(save, plain):
    fine = save("fine.fits", {"OVERSAMP": 4}, PRIMARY=star(1.0, 4))
    assert opened(**plain | {"psf": fine}).psf.core_sigma == pytest.approx(1, abs=0.1)
    image = save("sky.fits", sky([[-1, 0], [0, 1]]) | {"MAGZP": 26.0}, PRIMARY=IMAGE)
    rolled = save("rolled.fits", sky([[0, 1], [1, 0]]), PRIMARY=star(1.0, squash=2))
    kernel = opened(**plain | {"image": image, "psf": rolled}).psf.kernel.numpy()
    expected = star(1.0, squash=2).T
    assert kernel == pytest.approx(expected / expected.sum(), abs=1e-4)


@pytest.mark.parametrize("blind", [False, True])
def test_other_columns_are_carried_along_unchanged(plain, tmp_path, blind):
    columns = {"ra": [150.123456789, np.nan], "id": ["007", "12"], "Theta_E": [1.5, 2.0]}
    columns |= {"=note": ["=1+1", "plain"], "object": [2**60 + 1, 5], "seconds": [7, 8]}
    table = pd.DataFrame(plain | {"name": ["A", "B"]} | columns)
    table.to_csv(tmp_path / "lenses.csv", index=False)
    result = sbi_lens.fit_images(tmp_path / "lenses.csv", out=tmp_path / "fit", blind=blind)
    result = sbi_lens.unblind(result.path) if blind else result
    assert "'=note" in (text := (result.path / "lenses.csv").read_text())
    assert "'=1+1" in text
    for lenses in (result.lenses, sbi_lens.load_result(result.path).lenses):
        assert lenses["ra"][0] == 150.123456789
        assert lenses["id"].tolist() == ["007", "12"]
        assert lenses["=note"].tolist() == ["=1+1", "plain"]
        assert [int(cell) for cell in lenses["object"]] == [2**60 + 1, 5]
        assert lenses["input_Theta_E"].tolist() == [1.5, 2.0]
        assert lenses["input_seconds"].tolist() == [7, 8]
