"""Fits other people's lensed quasars with default settings, and compares with their known values.

    python benchmarks/real_quasars.py REFERENCE FOLDER

REFERENCE is the folder that SBI_LENS_REFERENCE_DATA names. Fits that FOLDER holds are kept.
"""

import sys
from pathlib import Path

import pandas as pd
from real_lenses import compare, fitted, rms

import sbi_lens


def real(folder, out):
    lenses = fitted(folder / "catalogue.csv", out).set_index("name")
    compare(folder, lenses.reset_index())
    known = pd.read_csv(folder / "published.csv", index_col="name")
    table = lenses[["status", "seconds", "n_satellites", "theta_e"]].assign(known=known["theta_e"])
    for name in ("gamma", "ddt"):
        both = (lenses[f"{name}_err"] ** 2 + known[f"{name}_err"] ** 2) ** 0.5
        table[[name, f"{name}_err"]] = lenses[[name, f"{name}_err"]]
        table[f"{name}_pull"] = (lenses[name] - known[name]) / both
    print(table.round(3).to_string())


def planted(folder, out):
    lenses = fitted(folder / "catalogue.csv", out)
    compare(folder, lenses)
    ok = lenses[lenses["status"] == "ok"].set_index("name")
    known, result = (
        pd.read_csv(folder / "truth.csv", index_col="name").loc[ok.index],
        sbi_lens.load_result(out),
    )
    print(
        f"  H0 {result.parameters['h0']['median']:.2f} ± {result.posterior.sigma('h0'):.2f}; "
        f"a lens has {(ok['h0_err'] / known['h0']).median():.1%} in the median, and chi2 "
        f"{rms((ok['h0'] - known['h0']) / ok['h0_err']) ** 2:.2f}"
    )
    print(pd.crosstab(known["satellite_theta_e"] > 0, ok["n_satellites"]))


if __name__ == "__main__":
    reference, out = (Path(argument).absolute() for argument in sys.argv[1:])
    planted(reference / "planted-quasars", out / "planted-quasars")
    real(reference / "real-quasars", out / "real-quasars")
