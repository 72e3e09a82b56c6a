"""Settings for networks, apart from them so that reading a config does not import sbi."""

from typing import Literal, Self

from pydantic import Field

from sbi_lens.runtime.settings import Settings

Density = Literal["flow", "mixture"]
Target = Literal["posterior", "likelihood"]
_LEAST_STEPS, _GPU_FACTOR = 5000, 16


class Architecture(Settings):
    width: int = Field(64, ge=8, le=2048)
    depth: int = Field(3, ge=1, le=16)
    components: int = Field(6, ge=1, le=64)


class Schedule(Settings):
    epochs: int = Field(3, ge=1)
    batch_size: int = Field(1024, ge=16)
    learning_rate: float = Field(0.02, gt=0)

    def for_gpu(self, examples: int) -> Self:
        """Unless a size is stated, with batches as large as leave enough steps to learn in."""
        if "batch_size" in self.model_fields_set:
            return self
        size = min(max(examples // _LEAST_STEPS, self.batch_size), _GPU_FACTOR * self.batch_size)
        return self.model_copy(update={"batch_size": size})
