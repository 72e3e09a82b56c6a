"""The network alone on real lenses, beside their published Einstein radii, and what it costs.

python benchmarks/network_lenses.py REFERENCE FOLDER [ESTIMATOR]
"""

import sys
from pathlib import Path

import pandas as pd
from fits_cutouts import with_whole_paths

import sbi_lens
from sbi_lens.runtime.progress import quiet

SETS = ("slacs-images", "dinos", "planted-arcs", "bare-galaxies", "real-quasars", "planted-quasars")
TIMED, SURVEY = ("slacs-images", "dinos", "planted-quasars"), 3000


def scored(data, fit):
    lenses, line = fit.lenses, f"{len(fit.lenses)} lenses"
    ok = lenses["status"] == "ok"
    line += f", {(~ok).mean():.0%} flagged"
    if not (answers := [f for f in (data / "published.csv", data / "truth.csv") if f.exists()]):
        return line
    true = pd.read_csv(answers[0]).set_index("name")["theta_e"].reindex(lenses["name"]).to_numpy()
    miss, known = (lenses["theta_e"] - true).abs(), ~pd.isna(true)
    held = (miss < 1.96 * lenses["theta_e_err"])[ok & known]
    return (
        f"{line}; within 10%: {(miss < 0.1 * true).sum()} of {known.sum()}; 95% intervals hold "
        f"{held.sum()} of {len(held)}; median error "
        f"{(lenses['theta_e_err'] / lenses['theta_e'])[ok].median():.1%}; worst ok lens "
        f"{(miss / true)[ok].max():.0%} off"
    )


def rate(data, out, **options):
    """Lenses a core-second in a survey's worth of them, where pictures cost next to nothing."""
    table = with_whole_paths(data)
    many = table.sample(SURVEY, replace=True, random_state=0).assign(name=range(SURVEY))
    fit = sbi_lens.fit_images(many, out=out, method="neural", workers=0, **options)
    return 1 / fit.lenses["seconds"].mean()


def main(reference, folder, estimator=None):
    for name in SETS:
        data, options = Path(reference) / name, {"estimator": estimator, "overwrite": True}
        with quiet():
            fit = sbi_lens.fit_images(
                data / "catalogue.csv", out=Path(folder) / name, method="neural", **options
            )
        print(f"{name}: {scored(data, fit)}", *fit.answers, sep="\n  ", flush=True)
        if name in TIMED:
            with quiet():
                print(f"  {rate(data, Path(folder) / 'many', **options):.0f} a core-second")


if __name__ == "__main__":
    main(*sys.argv[1:])
