"""Real telescope images, with default settings, against published Einstein radii."""

import json

import pandas as pd
import pytest
from fits_cutouts import with_whole_paths

import sbi_lens


def some_of(folder, names, file="catalogue.csv"):
    table = with_whole_paths(folder, file)
    return table[table["name"].isin(names)].copy()


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("slacs-images", "J0252+0039"),  # a ring
        ("slacs-images", "J1106+5228"),  # a faint counter-image, and many dead pixels
        ("slacs-images", "J1451-0239"),  # two compact images, and a neighbour
        ("dinos", "SL2SJ0904-0059"),  # arcs brighter than the lens
        ("dinos", "SDSSJ1601+2138"),  # an inner image deep in the lens's light
        ("dinos", "SL2SJ1405+5243"),  # faint arcs, in coarse pixels
    ],
)
def test_hst_lenses(reference, tmp_path, folder, name):
    published = pd.read_csv(reference / folder / "published.csv", index_col="name")["theta_e"][name]
    lens = sbi_lens.fit_images(some_of(reference / folder, [name]), out=tmp_path).lenses.iloc[0]
    assert lens["status"] == "ok"
    assert lens["theta_e"] == pytest.approx(published, rel=0.05)


def test_a_euclid_cutout_named_alone_and_the_jwst_ring_in_three_bands(reference, tmp_path):
    euclid = pd.DataFrame({"name": ["euclid"], "image": [str(reference / "euclid/102020532.fits")]})
    table = pd.concat([euclid, some_of(reference / "jwst", ["COSMOSWebRing"])])
    lenses = sbi_lens.fit_images(table, out=tmp_path, workers=0).lenses
    assert lenses["status"].tolist() == ["ok", "ok"]
    assert lenses["theta_e"].tolist() == pytest.approx([1.24, 0.77], rel=0.05)
    assert [sorted(bands.split()) for bands in lenses["bands"]] == [
        ["VIS"],
        ["F150W", "F277W", "F444W"],
    ]


def test_planted_arcs_give_their_slopes_and_bare_galaxies_give_none(reference, tmp_path):
    names = ["arcs02", "arcs06", "arcs16"]
    truth = pd.read_csv(reference / "planted-arcs/truth.csv", index_col="name").loc[names]
    bare = some_of(reference / "bare-galaxies", ["SDSSJ0252+0039", "SL2SJ0858-0143"])
    table = pd.concat([some_of(reference / "planted-arcs", names), bare])
    lenses = sbi_lens.fit_images(table, out=tmp_path, workers=0).lenses.set_index("name")
    assert lenses["status"].str[:7].tolist() == ["ok"] * 3 + ["no arcs"] * 2
    for name in ("theta_e", "gamma"):
        assert ((lenses[name] - truth[name]) / lenses[f"{name}_err"])[names].abs().max() < 2.5


@pytest.mark.parametrize(
    "names",
    [
        ["J1251+2935"],  # a bright host, and a noisy PSF
        pytest.param(["RXJ1131-1231", "PG1115+080", "WGD2038-4008"], marks=pytest.mark.slow),
    ],
)
def test_hst_quads(reference, tmp_path, names):
    published = pd.read_csv(reference / "real-quasars/published.csv", index_col="name").loc[names]
    table = some_of(reference / "real-quasars", names)
    lenses = sbi_lens.fit_images(table, out=tmp_path, workers=0).lenses.set_index("name").loc[names]
    assert (lenses["status"] == "ok").all()
    assert (lenses["n_images"] == 4).all()
    alone = published["perturbers"] == 0
    assert ((lenses["theta_e"] / published["theta_e"] - 1)[alone].abs() < 0.05).all()
    for name in ("gamma", "ddt"):
        errors = (lenses[f"{name}_err"] ** 2 + published[f"{name}_err"] ** 2) ** 0.5
        assert not ((lenses[name] - published[name]).abs() > 3 * errors).any()


def test_planted_quasars_give_h0_and_only_their_own_satellites(reference, tmp_path):
    names = ["quasar13", "quasar18"]  # the first has lensed clumps outside its ring
    truth = pd.read_csv(reference / "planted-quasars/truth.csv", index_col="name").loc[names]
    table = some_of(reference / "planted-quasars", names)
    lenses = sbi_lens.fit_images(table, out=tmp_path, workers=0).lenses.set_index("name")
    assert lenses["n_satellites"].tolist() == [0, 1]
    for name in ("theta_e", "gamma", "h0"):
        assert ((lenses[name] - truth[name]).abs() < 2.5 * lenses[f"{name}_err"]).all()


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("correlated-noise", ["corr2", "corr5", "corr13"]),
        ("mask-bits", ["rubin_bits"]),
        ("oversamp-card", ["oversampcard"]),
        pytest.param("naked-cusp", ["naked2"], marks=pytest.mark.slow),
        pytest.param("microlensed-saddle", ["micro10"], marks=pytest.mark.slow),
        ("small-separation", ["tiny"]),
        ("undersampled-psf", ["under1"]),
    ],
)
def test_cases_that_once_went_wrong(reference, tmp_path, case, names):
    folder = reference / "cases" / case
    table = some_of(folder, names, "lenses.csv")
    for _, lens in sbi_lens.fit_images(table, out=tmp_path, workers=0).lenses.iterrows():
        truth = json.loads((folder / f"{lens['name']}_truth.json").read_text())
        assert lens["status"] == "ok"
        assert not lens["quasar"] or lens["n_images"] == truth["n_images"]
        for name in ["theta_e", "gamma", "e1", "e2", "gamma1", "gamma2", *["h0"] * lens["quasar"]]:
            assert abs(lens[name] - truth[name]) < 3 * lens[f"{name}_err"]
