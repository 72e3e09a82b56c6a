"""What a fit of one lens assumes besides its prior, and how long it samples."""

from typing import Literal, Self

from pydantic import Field

from sbi_lens.runtime.settings import Settings

Method = Literal["refined", "neural"]


class Tolerances(Settings):
    # How far rays through the quasar's images may miss it, in arcsec: substructure deflects them.
    astrometry: float = Field(0.001, ge=1e-4, le=0.05)
    # The error of each pixel of a PSF, as a share of its value. A store's own PSF is exact.
    psf_error: float = Field(0.05, ge=0, le=1)
    max_chi2: float = Field(1.5, ge=1)  # per pixel, for a lens to be ok


MORE_DRAWS = (4, 16)  # times as many, for lenses whose draws are too few to reweight


class LensSampling(Settings):
    effective_draws: int = Field(200, ge=50, le=100_000)
    max_renders: int = Field(30_000, ge=1000)

    @property
    def draws(self) -> int:
        """How many are kept."""
        return 5 * self.effective_draws // 2

    def times(self, factor: int) -> Self:
        return self.model_copy(update={name: factor * value for name, value in self})
