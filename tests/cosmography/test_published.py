"""Published lenses: convergences, chains and dispersions."""

import numpy as np
import pandas as pd
import peer_hierarc
import pytest
import torch
from astropy.cosmology import FlatwCDM
from scipy.stats import gaussian_kde, multivariate_normal, norm

import sbi_lens
from sbi_lens import InputError
from sbi_lens.cosmography.hierarchy import hierarchy_of
from sbi_lens.io.distance_tables import read_distances
from sbi_lens.physics.jeans import Aperture, dispersion

UNIVERSE = FlatwCDM(70, 0.3)
NEAR, FAR = UNIVERSE.comoving_distance([0.5, 2.0]).value
DDT, DD, RATIO = NEAR * FAR / (FAR - NEAR), NEAR / 1.5, FAR / (FAR - NEAR)
LENS = {"name": "A", "z_lens": 0.5, "z_source": 2.0}
TIMED = {"ddt": DDT, "ddt_plus": 120.0, "ddt_minus": 90.0}
SKEWED = {"kappa_ext": 0.02, "kappa_ext_plus": 0.05, "kappa_ext_minus": 0.03}
MODEL = {"theta_e": 1.2, "gamma": 2.05, "gamma_err": 0.04, "r_eff": 1.1}
ROUND = {"sigma_v": 255.0, "sigma_v_err": 12.0, "sigma_v_seeing": 0.7, "aperture_radius": 0.8}
BINS = pd.DataFrame(
    {"sigma_v": [270, 255, 240], "aperture_inner_radius": [0, 0.3, 0.7]}
    | {"aperture_radius": [0.3, 0.7, 1.5], "sigma_v_seeing": 0.15}
)
COVARIANCE = 64 * (0.7 * np.eye(3) + 0.3)
SHEET = {"mu_lambda": 0.95, "sigma_lambda": 0.04}


def table(folder, *rows):
    pd.DataFrame([LENS | row for row in rows]).to_csv(folder / "lenses.csv", index=False)
    return folder / "lenses.csv"


def binned(folder):
    BINS.to_csv(folder / "bins.csv", index=False)
    np.savetxt(folder / "covariance.txt", COVARIANCE)
    return {"kinematics": "bins.csv", "sigma_v_covariance": "covariance.txt"}


def log_likelihood(path, h0, **others):
    """Relative to its value at the first H0."""
    hyper = {"omega_m": 0.3, "w": -1.0} | others
    hyper = {k: torch.full((len(h0),), float(v)) for k, v in hyper.items()} | {
        "h0": torch.tensor(h0)
    }
    kind = "constant" if "mu_beta_ani" in hyper else "osipkov-merritt"
    values = sum(hierarchy_of(read_distances(path, None)[1], kind)(hyper)).numpy()
    return values - values[0]


def skewed(median, plus, minus, z):
    return median + plus * ((plus / minus) ** z - 1) / (plus / minus - 1)


def ddt_density(distance):
    z = np.log(1 + (distance - DDT) * (120 / 90 - 1) / 120) / np.log(120 / 90)
    return np.nan_to_num(norm.pdf(z) / (120 / 90) ** z)


def test_radial_bins_with_a_sheet_and_a_skewed_convergence_match_a_direct_sum(tmp_path):
    path, h0 = table(tmp_path, TIMED | SKEWED | MODEL | binned(tmp_path)), [66.0, 58, 62, 70, 76]
    found = log_likelihood(path, h0, **SHEET, mu_beta_ani=0.1, sigma_beta_ani=0.08)

    z = np.random.default_rng(0).normal(size=(4, 60_000))
    sheet = (0.95 + 0.04 * z[0]) * (1 - skewed(0.02, 0.05, 0.03, z[1]))
    slope, beta = torch.tensor(2.05 + 0.04 * z[2]), torch.tensor(0.1 + 0.08 * z[3])
    apertures = [Aperture(2 * b, 0.15, hole=2 * a) for a, b in ((0, 0.3), (0.3, 0.7), (0.7, 1.5))]
    one = torch.ones(1).double()
    bins = [
        dispersion(1.2 * one, slope, 1.1 * one, beta, a.weights(), "constant") for a in apertures
    ]
    predicted = np.column_stack(bins) * np.sqrt(RATIO * sheet.clip(min=0))[:, None]
    kinematic = multivariate_normal(BINS["sigma_v"], COVARIANCE).pdf(predicted)
    with np.errstate(invalid="ignore"):
        expected = np.log([np.mean(kinematic * ddt_density(DDT * 70 / h * sheet)) for h in h0])
    np.testing.assert_allclose(found, expected - expected[0], atol=0.06, rtol=0.04)


@pytest.mark.parametrize("constant", [False, True])
def test_hierarc_gives_the_exported_lenses_the_same_likelihood(constant, tmp_path):
    rows = [TIMED | SKEWED | MODEL | binned(tmp_path), TIMED, MODEL | ROUND | SKEWED]
    path, h0 = table(tmp_path, *rows), [68.0, 64, 72]
    config = {"model": {"anisotropy": "constant"}} if constant else {}
    config = sbi_lens.load_config("tdcosmo2020", **config)
    (file,) = sbi_lens.export(path, format="hierarc", out=tmp_path / "out", config=config).files
    orbits = ("beta_ani", 0.1) if constant else ("anisotropy", 0.3)
    others = SHEET | {f"mu_{orbits[0]}": orbits[1], f"sigma_{orbits[0]}": 0.05, "w": -0.9}
    lenses, theirs = peer_hierarc.load(file, constant, 600), []
    for value in h0:
        np.random.seed(0)
        theirs.append(peer_hierarc.log_likelihood(lenses, others | {"h0": value, "omega_m": 0.3}))
    np.testing.assert_allclose(
        log_likelihood(path, h0, **others), np.subtract(theirs, theirs[0]), atol=0.2
    )


def test_a_convergence_is_the_same_as_points_or_samples(tmp_path):
    z = norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    np.save(tmp_path / "skewed.npy", skewed(0.02, 0.05, 0.03, z))
    np.savetxt(tmp_path / "even.txt", 0.05 + 0.02 * z, header="kappa")
    kinds = [
        SKEWED,
        {"kappa_ext_samples": "skewed.npy"},
        {"kappa_ext": 0.05, "kappa_ext_err": 0.02},
    ]
    kinds += [{"kappa_ext_samples": "even.txt"}, {"kappa_ext": 0.05, "kappa_ext_err": 0}, {}]
    lenses = read_distances(table(tmp_path, *(TIMED | kind for kind in kinds)), None)[1]
    found = np.array([lens.distance.percentiles() for lens in lenses])
    np.testing.assert_allclose(found[[0, 2]], found[[1, 3]], rtol=1e-3)
    np.testing.assert_allclose(found[4], found[5] / 0.95, rtol=1e-3)


@pytest.mark.parametrize("header", ["", "ddt,weight", "# Dt  w"])
def test_a_chain_with_weights_in_either_order(header, tmp_path):
    flat = np.random.default_rng(0).uniform(2000, 4000, 20_000)
    chain = np.column_stack([flat, norm.pdf(flat, 3000, 150)])
    np.savetxt(
        tmp_path / "a", chain if header else chain[:, ::-1], "%g", ",", header=header, comments=""
    )
    (lens,) = read_distances(table(tmp_path, {"samples": "a"}), None)[1]
    np.testing.assert_allclose(lens.distance.percentiles(), [2850, 3000, 3150], atol=8)


def test_a_chain_with_the_lenses_own_distance_uses_both(tmp_path):
    middle, covariance = np.log([1.1 * DD, DDT]), [[0.01, 0.002], [0.002, 0.0025]]
    chain = np.exp(multivariate_normal(middle, covariance).rvs(50_000, random_state=0))
    np.savetxt(tmp_path / "a.csv", chain, delimiter=",", header="dd,ddt", comments="")
    h0 = np.array([70.0, 62, 66, 74, 78])
    points = np.log([DD, DDT]) + np.log(70 / h0)[:, None]
    expected = multivariate_normal(middle, covariance).logpdf(points) - points.sum(1)
    found = log_likelihood(table(tmp_path, {"samples": "a.csv"}), h0)
    np.testing.assert_allclose(found, expected - expected[0], atol=0.08)
    with pytest.raises(InputError, match="count twice"):
        read_distances(table(tmp_path, {"samples": "a.csv"} | MODEL | ROUND), None)


def test_precise_distances_give_w(tmp_path):
    rows = []
    for redshifts in [(0.1, 0.5), (0.3, 3.0), (0.6, 0.9), (1.5, 4.0)] * 10:
        near, far = FlatwCDM(66, 0.3, w0=-1.4).comoving_distance(redshifts).value
        ddt = near * far / (far - near)
        rows.append(dict(zip(LENS, (len(rows), *redshifts), strict=True)))
        rows[-1] |= {"ddt": ddt, "ddt_plus": ddt / 100, "ddt_minus": ddt / 100}
    config = sbi_lens.ImageConfig(model={"w": {"uniform": [-2.5, 0]}})
    found = sbi_lens.fit_h0(table(tmp_path, *rows), out=tmp_path / "fit", config=config).parameters
    assert [found["h0"]["median"], found["w"]["median"]] == pytest.approx([66, -1.4], rel=0.01)


def test_tdcosmo2020(reference, tmp_path):
    path = reference / "tdcosmo2020/distances.csv"
    result = sbi_lens.fit_h0(path, out=tmp_path, config="tdcosmo2020")
    found = [result.parameters["h0"]["median"], result.posterior.sigma("h0")]
    assert found == pytest.approx([78.2, 6.2], abs=1)
    assert result.parameters["h0_power_law"]["median"] == pytest.approx(73.7, abs=0.5)


def test_a_chain_of_h0licow(reference, tmp_path):
    row = {"z_lens": 0.745, "z_source": 1.789, "samples": reference / "h0licow/J1206_chain.csv"}
    found = sbi_lens.fit_h0(table(tmp_path, row), out=tmp_path / "fit").parameters["h0"]
    near, far = FlatwCDM(1, 0.3).comoving_distance([0.745, 1.789]).value
    h0, chain = np.linspace(40, 110, 281), pd.read_csv(row["samples"])[["ddt", "dd"]]
    density = gaussian_kde(chain.T, 0.15)([near * far / (far - near) / h0, near / 1.745 / h0])
    expected = np.interp([0.16, 0.5, 0.84], (density.cumsum() - density / 2) / density.sum(), h0)
    assert [found[key] for key in ("lower", "median", "upper")] == pytest.approx(expected, abs=0.8)


def test_lenses_without_distances_and_blinding(tmp_path):
    path = table(tmp_path, MODEL | ROUND, {"name": "B"} | TIMED | SKEWED)
    result = sbi_lens.fit_h0(path, out=tmp_path / "fit", blind=True)
    assert "mu_lambda" in result.parameters and "h0" not in result.parameters
    assert not result.lenses.filter(like="ddt").notna().any(axis=None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (TIMED | {"kappa_ext": 0.1}, "no column kappa_ext_err"),
        (TIMED | SKEWED | {"kappa_ext_err": 0.02}, "one kind of error"),
        (TIMED | {"kext": 0.1, "kext_err": 0.02}, "--column kappa_ext=kext"),
        (TIMED | ROUND, "no column theta_e"),
        (MODEL | ROUND | {"aperture_inner_radius": 0.9}, "less than an aperture_radius"),
        (MODEL | ROUND | {"kinematics": "bins.csv"}, "also has a file"),
        (MODEL | {"kinematics": "bins.csv"}, "no column sigma_v_err"),
        (MODEL | {"kinematics": "bins.csv", "sigma_v_covariance": "bins.csv"}, "3 rows and 3"),
        (MODEL | ROUND | {"sigma_v_covariance": "covariance.txt"}, "column kinematics"),
        ({"samples": "covariance.txt"}, "at least 100 rows"),
        ({"samples": "commas.txt"}, "decimal commas"),
        ({"samples": "absent.txt"}, "cannot be read"),
    ],
)
def test_mistakes_are_named(row, message, tmp_path):
    binned(tmp_path)
    (tmp_path / "commas.txt").write_text("3000,25\n" * 200)
    with pytest.raises(InputError, match=message):
        read_distances(table(tmp_path, row), None)


def test_a_lens_that_a_sheet_puts_outside_the_prior_of_h0_is_kept(tmp_path):
    heavy = {name: 0.6 * value for name, value in TIMED.items()} | {"name": "B"}
    config = sbi_lens.ImageConfig(model={"h0": {"uniform": (60, 80)}})
    bare = sbi_lens.fit_h0(table(tmp_path, TIMED, heavy), out=tmp_path / "bare", config=config)
    assert bare.lenses["status"].str[:7].tolist() == ["ok", "outside"]
    rows = TIMED | MODEL | ROUND, heavy | MODEL | ROUND | {"sigma_v": 200.0}
    free = sbi_lens.fit_h0(table(tmp_path, *rows), out=tmp_path / "free", config=config)
    assert free.lenses["status"].tolist() == ["ok", "ok"]
    assert free.lenses["h0"].isna().tolist() == [False, True]
    assert free.parameters["sigma_lambda"]["median"] > 0.15
