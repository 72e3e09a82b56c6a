"""Fits other people's lenses with default settings, and compares with their published values.

    python benchmarks/real_lenses.py REFERENCE FOLDER

REFERENCE is the folder that SBI_LENS_REFERENCE_DATA names. Fits that FOLDER holds are kept.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from measure import command

import sbi_lens

SETS = ("slacs-images", "dinos", "planted-arcs", "bare-galaxies", "euclid", "jwst")


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def fitted(catalogue, out):
    if not (out / "summary.json").exists():
        print(f"{out.name}: {command('fit', 'images', catalogue, '--out', out)}")
    return sbi_lens.load_result(out).lenses


def compare(folder, lenses):
    ok = lenses[lenses["status"] == "ok"]
    times = f"median {lenses['seconds'].median():.1f} s, most {lenses['seconds'].max():.1f} s"
    print(f"{folder.name}: {len(ok)} of {len(lenses)} ok; {times}")
    files = [path for path in (folder / "truth.csv", folder / "published.csv") if path.exists()]
    if not files:
        print(ok[["name", "theta_e", "theta_e_err"]].to_string(header=False, index=False))
        return
    known = pd.read_csv(files[0], index_col="name").loc[ok["name"]].set_axis(ok.index)
    miss = ok[["theta_e", "gamma"]] - known.reindex(columns=["theta_e", "gamma"])
    off, pulls = (miss["theta_e"] / known["theta_e"]).abs(), miss["theta_e"] / ok["theta_e_err"]
    wrong, errors = (off > 0.1) & (pulls.abs() > 3), ok["theta_e_err"] / ok["theta_e"]
    print(
        f"  radii: {(off < 0.05).sum()} within 5%, {wrong.sum()} wrong; in the median "
        f"{off.median():.1%} off, with an error of {errors.median():.1%}"
    )
    if files[0].stem == "truth":
        print(
            f"  slopes: bias {miss['gamma'].mean():+.3f}, {rms(miss['gamma']):.3f} rms; pulls "
            f"{rms(miss['gamma'] / ok['gamma_err']):.2f}, and of radii {rms(pulls):.2f}"
        )


def bands(reference, folder):
    table = pd.read_csv(reference / "dinos/bands.csv")
    apart = table.assign(lens=table["name"], name=table["name"] + " " + table["band"])
    for part in ("image", "noise", "psf", "mask"):
        apart[part] = [reference / "dinos" / file for file in apart[part]]
    apart.to_csv(folder / "apart.csv", index=False)
    single = fitted(folder / "apart.csv", folder / "bands-apart").query("status == 'ok'")
    joint = fitted(reference / "dinos/bands.csv", folder / "bands-together").query("status == 'ok'")
    pairs = single.merge(single, on="lens").query("name_x < name_y")
    print(f"bands: {len(single)} of {len(table)} ok, {len(pairs)} pairs; {len(joint)} together")
    print(f"  together in a median of {joint['seconds'].median():.1f} s")
    for name in ("theta_e", "gamma", "e1", "gamma1"):
        error = f"{name}_err"
        pulls = (pairs[f"{name}_x"] - pairs[f"{name}_y"]) / np.hypot(
            *(pairs[f"{error}_{k}"] for k in "xy")
        )
        ratio = joint.set_index("name")[error] / single.groupby("lens")[error].min()
        print(
            f"  {name}: pulls {rms(pulls):.2f}, median error {single[error].median():.3f}; "
            f"together {ratio.median():.2f} of the best band's"
        )


def main(reference, folder):
    reference, folder = Path(reference).absolute(), Path(folder)
    for name in SETS:
        compare(reference / name, fitted(reference / name / "catalogue.csv", folder / name))
    bands(reference, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
