"""The colours, symbols and number formats that all reports share."""

from sbi_lens.inference.posterior import interval

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
SYMBOLS = {
    "mu_dm": r"$\mu_{\rm DM}$ (log $M_\odot$)",
    "beta_dm": r"$\beta_{\rm DM}$",
    "xi_dm": r"$\xi_{\rm DM}$",
    "sigma_dm": r"$\sigma_{\rm DM}$ (dex)",
    "mu_gamma": r"$\mu_\gamma$",
    "beta_gamma": r"$\beta_\gamma$",
    "xi_gamma": r"$\xi_\gamma$",
    "sigma_gamma": r"$\sigma_\gamma$",
    "log_alpha_sps": r"$\log\,\alpha_{\rm sps}$",
    "sigma_alpha": r"$\sigma_\alpha$ (dex)",
    "h0": r"$H_0$ (km/s/Mpc)",
    "h0_offset": r"$H_0$ offset",
    "omega_m": r"$\Omega_{\rm m}$",
    "mu_slope": r"$\mu_{\rm slope}$",
    "sigma_slope": r"$\sigma_{\rm slope}$",
    "theta_e": r"$\theta_{\rm E}$",
    "mu_theta_e": r"$\mu_{\theta_{\rm E}}$ (arcsec)",
    "sigma_theta_e": r"$\sigma_{\theta_{\rm E}}$ (arcsec)",
    "mu_ellipticity": r"$\mu_e$",
    "sigma_ellipticity": r"$\sigma_e$",
    "mu_shear": r"$\mu_{\rm shear}$",
    "sigma_shear": r"$\sigma_{\rm shear}$",
    "mu_lambda": r"$\mu_\lambda$",
    "sigma_lambda": r"$\sigma_\lambda$",
    "mu_anisotropy": r"$\mu_{\rm ani}$ (dex)",
    "sigma_anisotropy": r"$\sigma_{\rm ani}$ (dex)",
    "mu_m5": r"$\mu_5$ (log $M_\odot$)",
    "mu_m200": r"$\mu_{200}$ (log $M_\odot$)",
    **{f"{k}_m{n}": rf"$\{k}_{{{n}}}$" for k in ("beta", "xi", "sigma") for n in (5, 200)},
    **{f"{k}_slope": rf"$\{k}_{{\rm slope}}$" for k in ("beta", "xi")},
    "contraction_efficiency": "contraction",
    "mu_z_source": r"$\mu_{z_{\rm s}}$",
    "theta_0": r"$\theta_0$ (arcsec)",
    "log_rs_ratio": r"$\Delta\log r_s$",
}


def interval_cell(values: dict[str, float]) -> str:
    return interval(values).replace(" ", "\N{NO-BREAK SPACE}").replace("-", "\N{MINUS SIGN}")
