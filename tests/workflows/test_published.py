"""Fits of other people's lenses."""

import pandas as pd
import pytest

from sbi_lens import fit_population

FITS = {
    "--model extended": {},
    "--model base": {"model": "base"},
    "--model extended --ignore-magnification": {"ignore_magnification": True},
    "--model base --ignore-magnification": {"model": "base", "ignore_magnification": True},
    "--model extended --lensing positions-unbounded": {"lensing": "positions-unbounded"},
    "--model extended --lensing einstein-radius": {"lensing": "einstein-radius"},
}


@pytest.mark.parametrize(
    "options", [pytest.param(key, marks=[pytest.mark.slow] * bool(FITS[key])) for key in FITS]
)
def test_the_papers_lenses_give_the_converged_posterior(reference, tmp_path, options):
    folder = reference / "sonnenfeld2021"
    result = fit_population(
        folder / "catalogue.csv", out=tmp_path, config="sonnenfeld2021", **FITS[options]
    )
    expected = pd.read_csv(folder / "posteriors.csv").query("options == @options")
    assert set(result.parameters) == set(expected["parameter"])
    wrong_widths = []
    for row in expected.itertuples():
        sigma, found = (row.upper - row.lower) / 2, result.parameters[row.parameter]
        assert found["median"] == pytest.approx(row.median, abs=0.25 * sigma), row.parameter
        if result.posterior.sigma(row.parameter) != pytest.approx(sigma, rel=0.2):
            wrong_widths.append(row.parameter)
        assert found["ess"] >= 1000
    assert result.summary["n_lenses_fitted"] == 1000
    if options == "--model extended":
        assert all(check.passed for check in result.checks.values())
    if options == "--model base":
        assert result.checks["scatter"].share_above < 0.01
        assert any("scatter of Einstein radii" in warning for warning in result.warnings)
    if options == "--model extended --ignore-magnification" and wrong_widths == ["sigma_gamma"]:
        pytest.xfail("sigma_gamma's 84th percentile lies on a plateau; see docs/validation.md")
    assert not wrong_widths


def test_slacs_fits_with_column_names_alone(reference, tmp_path):
    columns = {"z_lens": "zd", "z_source": "zs", "r_eff": "Reff_arcsec", "theta_e": "theta_Ein"}
    columns |= {"log_mstar": "lMstar_Chab", "log_mstar_err": "lMstar_err"}
    result = fit_population(reference / "slacs/SLACS_table.cat", out=tmp_path, columns=columns)
    assert result.summary["converged"]
    assert result.lenses["status"].tolist() == ["ok"] * 59
    # Published values run from Chabrier (0) to a little above Salpeter (0.25).
    assert 0 < result.parameters["log_alpha_sps"]["median"] < 0.35
