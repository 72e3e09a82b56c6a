import numpy as np
import pytest
import torch
from astropy.cosmology import FlatLambdaCDM
from hypothesis import given
from hypothesis import strategies as st

import sbi_lens
from sbi_lens import InputError
from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.distances import Distance
from sbi_lens.cosmography.hierarchy import hierarchy_of
from sbi_lens.cosmography.hyper import JointPrior
from sbi_lens.cosmography.joint_fit import fit_jointly
from sbi_lens.cosmography.published import Published
from sbi_lens.inference.priors import Normal, Uniform
from sbi_lens.runtime.random import Random

CHAIN_ERROR = 0.06  # four standard errors of a sigma from 4000 effective draws
HEADER = "name,z_lens,z_source,ddt,ddt_plus,ddt_minus\n"


def ddt(z_lens, z_source, h0=70.0, omega_m=0.3):
    near, far = FlatLambdaCDM(h0, omega_m).comoving_distance([z_lens, z_source]).value
    return near * far / (far - near)


def lens(error=0.03, kappa=0.0, kappa_err=0.0):
    pulls = np.random.default_rng(0).normal(size=2000)
    distances = ddt(0.5, 2) * np.exp(error * (pulls - pulls.mean()) / pulls.std())
    return Distance.from_draws(0.5, 2, distances, 1e-4 * distances, kappa, kappa_err)


def fit(distances, **priors):
    rows = [{"z_lens": d.z_lens, "z_source": d.z_source} for d in distances]
    lenses = [
        LensConstraints(row, d, published=Published(d))
        for row, d in zip(rows, distances, strict=True)
    ]
    return fit_jointly(lenses, JointPrior(**priors), 2.0, Random(0, "test"))


def joint(distances, **priors):
    posterior = fit(distances, **priors)
    return posterior.summary["h0"]["median"], posterior.sigma("h0")


def test_external_convergence_lowers_h0_and_adds_its_error():
    plain, sigma = joint([lens()])
    assert (plain, sigma) == pytest.approx((70, 2.1), abs=0.1)
    assert joint([lens(kappa=0.05)])[0] / plain == pytest.approx(0.95, abs=0.003)  # two chains
    assert joint([lens(kappa_err=0.04)])[1] == pytest.approx(0.05 * 70, rel=CHAIN_ERROR)


@pytest.mark.parametrize("n", [2, 200, 5000])
def test_errors_shrink_with_the_root_of_the_number_of_lenses(n):
    distance = Distance.from_percentiles(
        0.5, 2, ddt(0.5, 2), 0.03 * ddt(0.5, 2), 0.03 * ddt(0.5, 2)
    )
    median, sigma = joint([distance] * n)
    assert sigma == pytest.approx(2.1 / np.sqrt(n), rel=CHAIN_ERROR)
    row = {"z_lens": 0.5, "z_source": 2.0}
    one = hierarchy_of([LensConstraints(row, distance, published=Published(distance))], "constant")
    h0 = 70 + 2.1 / np.sqrt(n) * torch.linspace(-3, 3, 61)
    values = n * sum(one({"h0": h0, "omega_m": 0 * h0 + 0.3, "w": 0 * h0 - 1}))
    curvature = np.polyfit(70 / h0.double() - 1, values, 2)[0]
    assert (-2 * curvature) ** -0.5 == pytest.approx(0.03 / np.sqrt(n), rel=0.02)
    assert median == pytest.approx(70, abs=0.1 * sigma)


def test_the_prior_is_counted_once():
    distance = Distance.from_percentiles(
        0.5, 2, ddt(0.5, 2), 0.03 * ddt(0.5, 2), 0.03 * ddt(0.5, 2)
    )
    assert joint([distance] * 100, h0=Normal(normal=(72, 0.21)))[0] == pytest.approx(71, abs=0.04)


@given(st.floats(0.02, 0.12), st.floats(0.6, 1.7))
def test_a_shifted_log_normal_passes_through_its_three_points(share, skew):
    found = Distance.from_percentiles(0.5, 2, 3000, 3000 * share * skew, 3000 * share).percentiles()
    expected = 3000 * np.array([1 - share, 1, 1 + share * skew])
    np.testing.assert_allclose(found, expected, atol=0.03 * 3000 * share)


def test_precise_distances_give_the_matter_density_too():
    redshifts = [(0.1, 0.5), (0.3, 3.0), (1.0, 1.5), (1.5, 4.0)] * 50
    distances = [ddt(*pair, 65, 0.15) for pair in redshifts]
    lenses = [
        Distance.from_percentiles(*z, d, d / 100, d / 100)
        for z, d in zip(redshifts, distances, strict=True)
    ]
    posterior = fit(lenses, omega_m=Uniform(uniform=(0.05, 0.5)))
    assert posterior.summary["h0"]["median"] == pytest.approx(65, abs=0.1)
    assert posterior.summary["omega_m"]["median"] == pytest.approx(0.15, abs=0.01)


def test_h0licow(reference, tmp_path):
    result = sbi_lens.fit_h0(reference / "h0licow/distances.csv", out=tmp_path, omega_m="free")
    h0 = result.parameters["h0"]
    assert [h0["lower"], h0["median"], h0["upper"]] == pytest.approx([71.5, 73.3, 75.0], abs=0.3)
    assert sbi_lens.load_result(tmp_path).parameters == result.parameters


def test_samples_and_percentiles_agree(tmp_path):
    samples = np.random.default_rng(0).normal(3000, 150, 20_000)
    np.savetxt(tmp_path / "a.txt", samples, header="ddt", comments="")
    (tmp_path / "both.csv").write_text(
        "name,z_lens,z_source,ddt "
        "[Gpc],ddt_plus,ddt_minus,samples\n=A,.5,2,,,,a.txt\nB,.5,2,3,150,150,\n"
    )
    lenses = sbi_lens.fit_h0(tmp_path / "both.csv", out=tmp_path / "fit").lenses
    np.testing.assert_allclose(lenses[["ddt", "ddt_err"]], [[3000, 150]] * 2, atol=5)
    assert "'=A" in (tmp_path / "fit/lenses.csv").read_text()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('A,0.5,2,"5,156",296,236', "row 1 .*column ddt: .*no thousands separator"),
        ("A,0.5,2,5156,296,-236", "column ddt_minus: .*without a sign"),
        ("A,0.5,2,5156,5452,4920", "column ddt_plus: .*the limit itself"),
        ("A,0.5,0.4,5156,296,236", "not behind the lens"),
        ("Total,3,9,21972,1841,1333", "is no lens"),
    ],
)
def test_mistakes_in_a_table_of_distances_are_named(tmp_path, row, message):
    (tmp_path / "d.csv").write_text(HEADER + row)
    with pytest.raises(InputError, match=message):
        sbi_lens.fit_h0(tmp_path / "d.csv", out=tmp_path / "fit")


def test_an_input_cannot_count_twice(tmp_path):
    (tmp_path / "d.csv").write_text(HEADER + "A,0.5,2,3000,150,150")
    with pytest.raises(InputError, match="twice"):
        sbi_lens.fit_h0(tmp_path / "d.csv", tmp_path / "." / "d.csv", out=tmp_path / "fit")
