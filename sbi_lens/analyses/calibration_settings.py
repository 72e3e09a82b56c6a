"""The [calibration] section, which both kinds of config have."""

from pydantic import Field

from sbi_lens.io.schema import MAX_LENSES
from sbi_lens.runtime.settings import Settings


class Calibration(Settings):
    surveys: int = Field(100, ge=5, le=100_000)
    n_lenses: int | None = Field(None, ge=1, le=MAX_LENSES)  # by default the survey's
