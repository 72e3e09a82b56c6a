"""From a catalogue's angles to the physical quantities that the likelihoods use."""

import torch
from torch import Tensor

from sbi_lens.population.model import Model
from sbi_lens.runtime.columns import Columns

# The ratio of source offset to asymmetry has a limit, but no value, for a perfect ring.
_MIN_ASYMMETRY = 1e-3


def physical(catalogue: Columns, model: Model) -> Columns:
    """Lenses in kpc and single precision. NaN marks what a lens lacks.

    `ring` is the Einstein radius where it was measured, and otherwise half the image separation.
    """
    absent = torch.full_like(catalogue["z_lens"], torch.nan)
    kpc, sigma_crit = model.cosmology.lensing_scales(catalogue["z_lens"], catalogue["z_source"])
    outer, inner = catalogue.get("theta_1", absent), catalogue.get("theta_2", absent).abs()
    images, ring = image_shape(kpc * outer, kpc * inner), kpc * catalogue.get("theta_e", absent)
    ratio = catalogue.get("radial_mag_ratio", absent).where(outer.isfinite(), absent)
    lenses = {
        "kpc_per_arcsec": kpc,
        "sigma_crit": sigma_crit,
        "log_reff": torch.log10(kpc * catalogue["r_eff"]),
        "log_mstar": catalogue["log_mstar"],
        "log_mstar_err": catalogue["log_mstar_err"],
        **images,
        "ring": ring.where(ring.isfinite(), images["half_separation"]),
        "ratio": ratio,
        "ratio_err": catalogue.get("radial_mag_ratio_err", absent).where(ratio.isfinite(), absent),
    }
    return {name: values.float() for name, values in lenses.items()}


def image_shape(outer: Tensor, inner: Tensor) -> Columns:
    """Eqs. 35 and 10."""
    asymmetry = ((outer - inner) / (outer + inner)).clamp(min=_MIN_ASYMMETRY)
    return {"half_separation": (outer + inner) / 2, "asymmetry": asymmetry}


def image_radii(lenses: Columns) -> Tensor:
    """The outer and inner image, (2, n); both at the Einstein radius for a lens with only that."""
    radii = lenses["half_separation"] * torch.stack(
        [1 + lenses["asymmetry"], 1 - lenses["asymmetry"]]
    )
    return radii.where(radii.isfinite(), lenses["ring"])
