"""Fits of real catalogues with a selection, of another group's mock, and of SLACS's own images.

python benchmarks/selection.py REFERENCE FOLDER [slacs] [mock] [images] [sugohi]
"""

import sys
from pathlib import Path

import pandas as pd
from measure import command

import sbi_lens

SHOWN = ("log_alpha_sps", "sigma_alpha", "mu_m5", "mu_slope", "sigma_m5", "beta_m5", "sigma_slope")
SHOWN += ("xi_slope", "theta_0", "source_radius")
SUGOHI = {"z_lens": "zd", "z_source": "zs", "theta_e": "rein_arcsec", "r_eff": "re_arcsec"}
SUGOHI |= {"sersic_index": "nser", "log_mstar": "logmchab", "log_mstar_err": "logmchab_err"}
# A rough stand-in for BOSS's CMASS galaxies, whose haloes are from weak lensing and not contracted.
CMASS = """
model = { mass = "contracted", pivot = 11.4, relative_theta_e_err = 0.1 }
[parent]
z_range = [0.45, 0.8]
log_mstar_range = [11.0, 12.3]
knee = 10.83
faint_slope = 3.0
size = [-14.71, 1.362]
size_scatter = 0.147
[prior]
contraction_efficiency = 0.0
mu_m200 = { normal = [12.79, 0.03] }
beta_m200 = { normal = [1.7, 0.14] }
sigma_m200 = { truncated_normal = [0.35, 0.03, 0.2, 0.5] }
"""


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else content.to_csv(index=False))
    return path


def fit(label, table, folder, config, *options):
    table = saved(folder / f"{label}.csv", table) if isinstance(table, pd.DataFrame) else table
    config = saved(folder / f"{label}.toml", config) if "=" in (config or "") else config
    options = [*options, *["--config", config] * bool(config), "--overwrite"]
    print(label, command("fit", "population", table, "--out", folder / label, *options))
    result = sbi_lens.load_result(folder / label)
    found = result.parameters
    values = [
        f"{k} {found[k]['median']:.3f} ± {result.posterior.sigma(k):.3f}"
        for k in SHOWN
        if k in found
    ]
    print(f"  {result.summary['n_lenses_fitted']} lenses: {', '.join(values)}")
    print(*(f"  {line}" for line in (result.answers[0], *result.warnings)), sep="\n", flush=True)
    return result


def slacs(reference, folder):
    table = reference / "slacs/catalogue.csv"
    fit("default", table, folder, None)
    fit("power-law", table, folder, "slacs-power-law")
    fit("no-selection", table, folder, "slacs-power-law", "--ignore-selection")
    fit("contracted", table, folder, "slacs-contracted")
    for efficiency in (0.0, 0.4, 0.8):
        config = f'extends = "slacs-contracted"\nprior.contraction_efficiency = {efficiency}'
        fit(f"efficiency-{efficiency}", table, folder, config)


def mock(reference, folder):
    table = pd.read_csv(reference / "sonnenfeld2023/catalogue.csv")
    fit("mock", table, folder, "sonnenfeld2023")
    fit("mock-large", table.query("theta_e > 1"), folder, "sonnenfeld2023")
    fit("mock-no-redshifts", table.drop(columns="z_source"), folder, "sonnenfeld2023")


def images(reference, folder):
    cutouts = pd.read_csv(reference / "slacs-images/catalogue.csv")
    for part in ("image", "noise", "psf"):
        cutouts[part] = [
            str(reference.absolute() / "slacs-images" / file) for file in cutouts[part]
        ]
    published = pd.read_csv(reference / "slacs/catalogue.csv")
    published["name"] = published["name"].str.removeprefix("SDSS")
    joined = cutouts.merge(published.drop(columns="theta_e"))
    print(
        command("fit", "images", saved(folder / "cutouts.csv", joined), "--out", folder / "images")
    )
    fitted = sbi_lens.load_result(folder / "images")
    fit("from-images", fitted.path, folder, "slacs-power-law")
    ok = fitted.lenses.query("status == 'ok'")["name"]
    fit("from-radii", published[published["name"].isin(ok)], folder, "slacs-power-law")


def sugohi(reference, folder):
    table = reference / "sugohi/summary_table.txt"
    renames = [word for ours, theirs in SUGOHI.items() for word in ("--column", f"{ours}={theirs}")]
    fit("sugohi-lenses", table, folder, CMASS, *renames, "--ignore-selection")
    fit("sugohi-all-found", table, folder, f'selection.finding = "all"\n{CMASS}', *renames)
    fit("sugohi", table, folder, CMASS, *renames)


if __name__ == "__main__":
    for part in sys.argv[3:] or ("slacs", "mock", "images", "sugohi"):
        globals()[part](Path(sys.argv[1]), Path(sys.argv[2]))
