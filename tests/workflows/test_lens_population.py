"""Galaxy-galaxy lenses, dispersions and blinding, from pixels to the result folder."""

import numpy as np
import pandas as pd
import pytest

import sbi_lens
from sbi_lens import InputError
from sbi_lens.analyses.images import joint
from sbi_lens.cosmography.joint_fit import TooFewDraws
from sbi_lens.runtime.tensor_files import read_tensors

SLIT = {"sigma_v": 250, "sigma_v_err": 15, "sigma_v_seeing": 0.8}
SLIT |= {"aperture_width": 1.0, "aperture_length": 2.0}


@pytest.mark.slow
def test_galaxy_galaxy_lenses_are_calibrated(tmp_path):
    store = sbi_lens.simulate("galaxies", 30, out=tmp_path / "mocks", seed=30)
    result = sbi_lens.fit_images(store.path, out=tmp_path / "fit", workers=0)
    assert result.summary["n_lenses_ok"] >= 28
    assert "h0" not in result.parameters
    for name in ("theta_e", "gamma"):
        errors = result.lenses[name] - store.read()[f"true_{name}"].numpy()
        assert 0.6 < np.sqrt(np.mean((errors / result.lenses[f"{name}_err"]) ** 2)) < 1.4
    assert abs(result.parameters["mu_slope"]["median"] - 2) < 3 * result.posterior.sigma("mu_slope")


@pytest.mark.slow
def test_files_of_both_kinds_are_told_apart_and_join_one_population(write_cutouts, tmp_path):
    quasars, galaxies = (write_cutouts(name, 2, tmp_path) for name in ("park2021", "galaxies"))
    unplaced = quasars[1:].drop(columns=quasars.filter(regex="^(x|y|dt)_"))
    table = pd.concat([quasars[:1].assign(**SLIT), unplaced, galaxies], ignore_index=True)
    result = sbi_lens.fit_images(table, out=tmp_path / "fit", workers=0)
    lenses = result.lenses
    assert lenses["status"].tolist() == ["ok"] * 4
    assert lenses["quasar"].tolist() == [1, 1, 0, 0]
    assert ((lenses["gamma"] - table["true_gamma"]).abs() < 3.5 * lenses["gamma_err"]).all()
    assert {"h0", "h0_power_law", "mu_lambda", "mu_slope"} <= set(result.parameters)
    assert "with the mass sheet free" in result._repr_html_()
    with pytest.raises(InputError, match="column aperture_length: the value is missing"):
        sbi_lens.info(table.assign(aperture_length=np.nan))


def test_blinding_hides_h0_in_every_file_until_it_is_lifted(park, tmp_path):
    store = sbi_lens.simulate(park, 2, out=tmp_path / "mocks").path
    plain = sbi_lens.fit_images(store, out=tmp_path / "plain", config=park)
    blind = sbi_lens.fit_images(store, out=tmp_path / "blind", config=park, blind=True)
    derived = sbi_lens.fit_h0(blind, out=tmp_path / "derived", config=park)
    secrets = [plain.parameters["h0"]["median"], *plain.lenses["h0"]]
    secrets = [f" {value:.1f}"[:5] for value in secrets] + [
        f"{v:.0f}." for v in plain.lenses["ddt"]
    ]
    assert any(secret in (plain.path / "report.html").read_text() for secret in secrets)
    for result in (blind, derived):
        assert list(result.posterior.draws) == ["h0_offset"]
        assert sbi_lens.load_result(result.path).lenses[["h0", "ddt"]].isna().all(axis=None)
        texts = [path.read_text() for path in result.path.glob("*.[jch][st]*")]
        assert len(texts) == 4
        assert not any(secret in text for secret in secrets for text in [*texts, str(result)])
    arrays = read_tensors(blind.path / "lenses/0.safetensors", "result")[1]
    assert not [name for name in arrays if "ddt" in name or "distance" in name]

    lifted = sbi_lens.unblind(blind.path)
    assert lifted.parameters == plain.parameters
    cells = [pd.read_csv(result.path / "lenses.csv", dtype=str) for result in (lifted, plain)]
    pd.testing.assert_frame_equal(*(table.drop(columns="seconds") for table in cells))
    assert np.array_equal(lifted.draws(0)["ddt_model"], plain.draws(0)["ddt_model"])


def test_lenses_with_too_few_draws_are_drawn_again(park, tmp_path, monkeypatch):
    original = joint.fit_jointly

    def demanding(lenses, *options):
        if len(lenses[1].draws["gamma"]) < 1000:
            raise TooFewDraws([1], ["2"])
        return original(lenses, *options)

    monkeypatch.setattr(joint, "fit_jointly", demanding)
    store = sbi_lens.simulate(park, 2, out=tmp_path / "mocks").path
    result = sbi_lens.fit_images(store, out=tmp_path / "fit", config=park)
    assert [len(result.draws(row)["gamma"]) for row in (0, 1)] == [500, 2000]
