"""Settings for networks, apart from them so that reading a config does not import sbi."""

from typing import Literal

from pydantic import Field

from sbi_lens.runtime.settings import Settings

Density = Literal["flow", "mixture"]
Target = Literal["posterior", "likelihood"]


class Architecture(Settings):
    width: int = Field(64, ge=8, le=2048)
    depth: int = Field(3, ge=1, le=16)
    components: int = Field(6, ge=1, le=64)


class Schedule(Settings):
    epochs: int = Field(3, ge=1)
    batch_size: int = Field(1024, ge=16)
    learning_rate: float = Field(0.02, gt=0)
