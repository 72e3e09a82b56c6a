"""Whether a lensed quasar needs flexible light at all.

Two Sersic profiles fix the slope three times as well as flexible light can, if that is what the
galaxies are. So their fit is taken where the flexible one found no use for its freedom, and agrees.
"""

from sbi_lens.imaging.fit.lens_fit import LensFit
from sbi_lens.imaging.fit.quasar.errors import host_clarity
from sbi_lens.imaging.fit.sharpening import Joint
from sbi_lens.imaging.model.source import Host
from sbi_lens.inference.results import OK

_CLEAR = 50.0  # the host's signal to noise, below which its departures would not show
_NO_DETAIL, _NO_ROUGHNESS, _RIGHT_PSF = 0.045, 0.5, 0.25  # shares of the usual
_MOST_CHI2, _AGREES = 1.15, 3.0  # per pixel; sigma


def looks_simple(joint: Joint) -> bool:
    band, *others = joint.bands
    host, foreground = band.likelihood.light, band.foreground
    assert isinstance(host, Host) and foreground.quasar
    return (
        not (others or foreground.neighbours or joint.prior.perturbers)
        and host_clarity(joint) > _CLEAR
        and float(host.strengths.log().mean().exp()) < _NO_DETAIL
        and foreground.roughness < _NO_ROUGHNESS
        and float(foreground.quasar.strengths[0]) < _RIGHT_PSF
        and not foreground.quasar.cutout.psf.aliasing
    )


def serves_as_well(simple: LensFit, flexible: LensFit) -> bool:
    if simple.status != OK or simple.diagnostics["chi2"] > _MOST_CHI2:
        return False
    slopes = flexible.draws["gamma"]
    apart = (simple.draws["gamma"].mean() - slopes.mean()).abs()
    alike = simple.best["image_x"].shape == flexible.best["image_x"].shape
    return alike and bool(apart <= _AGREES * slopes.std() + 1e-6)
