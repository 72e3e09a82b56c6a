"""Mock surveys with a selection and every measurement: both fits' cost, and how they agree.

python benchmarks/selected_surveys.py FOLDER LENSES [METHODS [SURVEYS [MASS...]]]
"""

import sys
from pathlib import Path

import numpy as np
from measure import command

import sbi_lens

CONFIG = """
model.mass = "{mass}"
parent = {{ z_range = [0.1, 0.8], log_mstar_range = [10.6, 12.5] }}
[survey]
images = false
log_mstar_err = 0.1
theta_e_err = 0.02
gamma_err = 0.15
sigma_v_err = 12.0
z_lens_err = 0.01
z_source_err = 0.05
missing_z_source = 0.5
sersic_index = {{ uniform = [2.5, 6.0] }}
truth = {{ sigma_dm = 0.1, sigma_gamma = 0.1 }}
"""


def rms(values):
    return f"{np.sqrt(np.mean(np.square(values))):.2f} rms and {np.abs(values).max():.2f} at most"


def main(folder, lenses, methods="exact,neural", surveys=1, *masses):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for mass in masses or ("gnfw", "power-law", "contracted"):
        config, store = Path(folder) / f"{mass}.toml", Path(folder) / f"{mass}.zarr"
        config.write_text(CONFIG.format(mass=mass))
        truth, shifts, widths = sbi_lens.load_config(config).simulator("survey").truth, [], []
        for seed in range(1, int(surveys) + 1):
            command("simulate", config, "-n", lenses, "--seed", seed, "--out", store, "--overwrite")
            fits = []
            for method in methods.split(","):
                out = Path(folder) / f"{mass}-{method}"
                options = ["--config", config, "--method", method, "--out", out, "--overwrite"]
                cost = command("fit", "population", store, *options)
                fit = sbi_lens.load_result(out)
                fits.append(
                    np.array(
                        [[p["median"], fit.posterior.sigma(k)] for k, p in fit.parameters.items()]
                    ).T
                )
                pulls = (fits[-1][0] - [truth[name] for name in fit.parameters]) / fits[-1][1]
                print(f"{mass} {method} {cost}; from the truth, {rms(pulls)}", flush=True)
            shifts += [(fits[-1][0] - fits[0][0]) / fits[0][1]]
            widths += [np.log(fits[-1][1] / fits[0][1])]
        if len(fits) > 1:
            print(
                f"{mass}, neural from exact: {rms(shifts)}; ln of the widths' ratio, {rms(widths)}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
