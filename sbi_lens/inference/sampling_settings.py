"""How long a chain runs, apart from it so that reading a config imports no sampler."""

from pydantic import Field

from sbi_lens.runtime.settings import Settings


class Sampling(Settings):
    effective_draws: int = Field(1000, ge=100, le=1_000_000)  # of every parameter
    max_calls: int = Field(400_000, ge=1000)  # of the likelihood
