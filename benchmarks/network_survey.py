"""The network alone on a store of realistic lenses, from the command line.

python benchmarks/network_survey.py FOLDER [LENSES]
"""

import sys
from pathlib import Path

import numpy as np
from measure import command

import sbi_lens

CONFIG = """
extends = "realistic"
survey.sigma_v_err = 0.0
instrument = { name = "euclid", rendering = "coarse" }
"""


def main(folder, lenses=100_000):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    (config := folder / "survey.toml").write_text(CONFIG)
    store, out = sbi_lens.simulate(config, int(lenses), out=folder / "mocks.zarr"), folder / "fit"
    print(command("fit", "images", store.path, "--method", "neural", "--out", out, "--overwrite"))
    fit, true = sbi_lens.load_result(out), store.columns(["true_theta_e", "true_gamma"])
    print(fit.notes[0], f"The report has {(out / 'report.html').stat().st_size / 1e6:.0f} MB.")
    ok = (fit.lenses["status"] == "ok").to_numpy()
    for name in ("theta_e", "gamma"):
        pulls = ((fit.lenses[name] - true[f"true_{name}"].numpy()) / fit.lenses[f"{name}_err"])[ok]
        print(f"{name}: 95% intervals hold {np.mean(abs(pulls) < 1.96):.1%}")
    slopes = true["true_gamma"]
    print(f"True slopes: {slopes.mean():.3f} and {slopes.std():.3f}", *str(fit).splitlines()[2:4])


if __name__ == "__main__":
    main(*sys.argv[1:])
