"""Small departures from one power law: lenstronomy's MULTIPOLE and SIS.

Positions are in arcsec from the component's centre, and have the lenses as their first axis.
"""

from torch import Tensor

from sbi_lens.physics.mass.power_law import per_row

_LEAST_RADIUS_SQUARED = 1e-18


def multipole_deflection(
    order: int, cosine: Tensor, sine: Tensor, x: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    """Of the potential r (c cos m phi + s sin m phi) / (1 - m^2) (Xu et al. 2015, as lenstronomy).

    Its convergence is (c cos m phi + s sin m phi) / 2r, so c + is = a_m exp(i m phi_m), in arcsec,
    is how far it moves the contours of an isothermal sphere at the Einstein radius.
    """
    u, v = sphere_deflection(x.new_ones(1), x, y)
    cos, sin = u, v
    for _ in range(order - 1):
        cos, sin = cos * u - sin * v, sin * u + cos * v
    cosine, sine = (per_row(part, x) / (1 - order**2) for part in (cosine, sine))
    outward, sideways = cosine * cos + sine * sin, order * (sine * cos - cosine * sin)
    return outward * u - sideways * v, outward * v + sideways * u


def sphere_deflection(theta_e: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Of a singular isothermal sphere, whose potential is theta_e r."""
    strength = per_row(theta_e, x) * (x * x + y * y).clamp(min=_LEAST_RADIUS_SQUARED).rsqrt()
    return strength * x, strength * y
