"""The paper's own method (Sonnenfeld & Cautun 2021, section 4.3), written plainly with SciPy.

Each lens gets a grid of 100 slopes by 201 halo masses, with a search for beta_max at every node.
Each likelihood call then integrates that grid with cubic splines. It shares no code with sbi_lens,
so it serves as an independent check as well as the baseline for speed.
"""

import time
from dataclasses import dataclass

import numpy as np
from astropy import constants, units
from astropy.cosmology import FlatLambdaCDM
from scipy.integrate import cumulative_trapezoid, trapezoid
from scipy.interpolate import splev, splint, splrep
from scipy.special import gamma, gammainc, gammaincinv, ndtr

import sbi_lens
from sbi_lens.io.catalogue import read_catalogue

COSMOLOGY = FlatLambdaCDM(H0=70, Om0=0.3)
SCALE_RADIUS, PIVOT, MIN_MAGNIFICATION = 100.0, 11.5, 1.0
SLOPES = np.linspace(0.8, 1.8, 100)
LOG_MDM = np.linspace(10.0, 12.0, 201)
SEARCH_STEP = 0.01  # kpc
B = gammaincinv(8, 0.5)


@dataclass
class LensGrid:
    log_reff: float
    log_mstar_measured: float
    log_mstar_err: float
    log_mstar: np.ndarray  # (slope, halo mass)
    weight: np.ndarray  # Jacobian, source prior and magnification likelihood


def halo_splines(slope):
    """Splines in ln R of the log projected mass and surface density, for unit mass within 5 kpc."""
    radii = np.geomspace(1e-4, 1e3, 700)
    t = np.linspace(0, 18, 1000)
    r = radii[:, None] * np.cosh(t)
    density = (r / SCALE_RADIUS) ** -slope * (1 + r / SCALE_RADIUS) ** (slope - 3)
    sigma = 2 * trapezoid(density * r, t)
    ring = 2 * np.pi * radii**2 * sigma
    mass = cumulative_trapezoid(ring, np.log(radii), initial=0) + ring[0] / min(2, 3 - slope)
    unit = np.exp(splev(np.log(5), splrep(np.log(radii), np.log(mass))))
    return [splrep(np.log(radii), np.log(values / unit)) for values in (mass, sigma)]


def lens_grid(row, halos):
    """`row` is a row of a catalogue, and `halos` holds `halo_splines` for each of SLOPES."""
    d_lens, d_source = (COSMOLOGY.angular_diameter_distance(z) for z in (row.z_lens, row.z_source))
    between = d_source - d_lens * (1 + row.z_lens) / (1 + row.z_source)
    sigma_crit = constants.c**2 / (4 * np.pi * constants.G) * d_source / (d_lens * between)
    sigma_crit = sigma_crit.to_value(units.Msun / units.kpc**2)
    kpc = d_lens.to_value(units.kpc) * units.arcsec.to(units.rad)
    images, r_eff = np.abs([row.theta_1, row.theta_2]) * kpc, row.r_eff * kpc
    search = np.arange(images[1], SEARCH_STEP / 2, -SEARCH_STEP)
    outward = np.arange(images[1], images[0], SEARCH_STEP)

    def lensing(x, halo, mstar, mdm):
        """The deflection, 1 / mu_r and 1 / mu_t."""
        u = B * (x / r_eff) ** 0.25
        mass = mstar * gammainc(8, u) + mdm * np.exp(splev(np.log(x), halo[0]))
        sigma = mstar * B**8 * np.exp(-u) / (8 * np.pi * r_eff**2 * gamma(8))
        sigma = sigma + mdm * np.exp(splev(np.log(x), halo[1]))
        alpha = mass / (np.pi * x * sigma_crit)
        return alpha, 1 + alpha / x - 2 * sigma / sigma_crit, 1 - alpha / x

    log_mstar, weight = np.zeros((2, len(SLOPES), len(LOG_MDM)))
    for i, halo in enumerate(halos):
        per_mstar, per_mdm = (lensing(images, halo, *m)[0].sum() for m in ((1, 0), (0, 1)))
        for j, mdm in enumerate(10**LOG_MDM):
            mstar = (images.sum() - mdm * per_mdm) / per_mstar
            if mstar <= 0:
                break
            log_mstar[i, j] = np.log10(mstar)
            alpha, radial, _ = lensing(images, halo, mstar, mdm)
            passed = np.prod(lensing(outward, halo, mstar, mdm)[1:], 0)
            if radial[1] <= 0 or np.any(-passed > 1 / MIN_MAGNIFICATION):
                continue
            alphas, radials, tangentials = lensing(search, halo, mstar, mdm)
            lost = (radials <= 0) | (-radials * tangentials > 1 / MIN_MAGNIFICATION)
            last = np.argmax(lost) - 1 if lost.any() else -1
            beta, beta_max = images[0] - alpha[0], alphas[last] - search[last]
            jacobian = radial.prod() / (per_mstar * mstar * np.log(10))
            ratio = gaussian(row.radial_mag_ratio, radial[1] / radial[0], row.radial_mag_ratio_err)
            weight[i, j] = jacobian * 2 * beta / beta_max**2 * ratio
    return LensGrid(np.log10(r_eff), row.log_mstar, row.log_mstar_err, log_mstar, weight)


def gaussian(x, mean, sigma):
    return np.exp(-0.5 * ((x - mean) / sigma) ** 2) / (np.sqrt(2 * np.pi) * sigma)


def log_likelihood(grid, hyper):
    """Eq. 31 for one lens, given a mapping of all the hyper-parameters."""
    log_msps = grid.log_mstar - hyper["log_alpha_sps"]
    mass = log_msps - PIVOT
    size = grid.log_reff - hyper["mu_reff"] - hyper["beta_reff"] * mass
    mean_mdm = hyper["mu_dm"] + hyper["beta_dm"] * mass + hyper["xi_dm"] * size
    mean_slope = hyper["mu_gamma"] + hyper["beta_gamma"] * mass + hyper["xi_gamma"] * size
    low, high = ((limit - mean_slope) / hyper["sigma_gamma"] for limit in SLOPES[[0, -1]])
    integrand = (
        grid.weight
        * gaussian(grid.log_mstar_measured, log_msps, grid.log_mstar_err)
        * gaussian(log_msps, hyper["mu_mstar"], hyper["sigma_mstar"])
        * gaussian(size, 0, hyper["sigma_reff"])
        * gaussian(LOG_MDM, mean_mdm, hyper["sigma_dm"])
        * gaussian(SLOPES[:, None], mean_slope, hyper["sigma_gamma"])
        / np.maximum(ndtr(high) - ndtr(low), 1e-15)
    )
    rows = [splint(LOG_MDM[0], LOG_MDM[-1], splrep(LOG_MDM, row)) for row in integrand]
    return np.log(splint(SLOPES[0], SLOPES[-1], splrep(SLOPES, rows)))


def core_hours(store, n_lenses, calls=50_000):
    """For a whole fit, scaled from a few lenses and calls: the method is linear in both."""
    rows = read_catalogue(store).table.head(4).itertuples()
    hyper = dict(sbi_lens.load_config("sonnenfeld2021").simulator("survey").hyper)
    halos = [halo_splines(slope) for slope in SLOPES]
    start = time.process_time()
    grids = [lens_grid(row, halos) for row in rows]
    built = time.process_time()
    for grid in grids * 20:
        log_likelihood(grid, hyper)
    per_grid = (built - start) / len(grids)
    per_call = (time.process_time() - built) / (20 * len(grids))
    print(f"The spline method: {per_grid:.1f} s a grid, {1000 * per_call:.1f} ms a lens a call")
    return n_lenses * (per_grid + calls * per_call) / 3600
