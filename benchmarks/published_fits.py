"""Fits the paper's own lenses, and prints the tables of docs/validation.md.

SBI_LENS_REFERENCE_DATA=FOLDER python benchmarks/published_fits.py
"""

import os
import tempfile
from pathlib import Path

import pandas as pd
from measure import command

import sbi_lens


def interval(lower, median, upper):
    return f"{median:.3f} ± {(upper - lower) / 2:.3f}"


def main(folder):
    for options, expected in pd.read_csv(folder / "posteriors.csv").groupby("options", sort=False):
        fit = ["fit", "population", folder / "catalogue.csv", "--config", "sonnenfeld2021"]
        print(f"\n`{options}`")
        with tempfile.TemporaryDirectory() as out:
            command(*fit, *options.split(), "--out", out)
            exact = sbi_lens.load_result(out)
        print({name: check.share_above for name, check in exact.checks.items()})
        for row in expected.itertuples():
            ours, sigma = exact.parameters[row.parameter], (row.upper - row.lower) / 2
            cells = [
                f"`{row.parameter}`",
                interval(ours["lower"], ours["median"], ours["upper"]),
                interval(row.published_lower, row.published_median, row.published_upper),
                f"{(ours['median'] - row.median) / sigma:+.2f}",
                f"{exact.posterior.sigma(row.parameter) / sigma:.2f}",
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(Path(os.environ["SBI_LENS_REFERENCE_DATA"]) / "sonnenfeld2021")
