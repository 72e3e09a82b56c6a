"""Settings for networks, apart from them so that reading a config does not import sbi."""

from typing import ClassVar, Literal, Self

from pydantic import Field

from sbi_lens.runtime.settings import Settings

Density = Literal["flow", "mixture"]
Target = Literal["posterior", "likelihood"]
_GPU_GROWTH = 16


class Architecture(Settings):
    width: int = Field(64, ge=8, le=2048)
    depth: int = Field(3, ge=1, le=16)
    components: int = Field(6, ge=1, le=64)


class Schedule(Settings):
    epochs: int = Field(3, ge=1)
    batch_size: int = Field(1024, ge=16)
    learning_rate: float = Field(0.02, gt=0)

    # Unless a size is stated, batches grow by up to this factor on a CPU, and 16 on a GPU.
    cpu_growth: ClassVar[int] = 1
    least_steps: ClassVar[int] = 5000

    def suited(self, examples: int, gpu: bool) -> Self:
        """With batches as large as leave enough steps to learn in."""
        most = self.batch_size * (_GPU_GROWTH if gpu else self.cpu_growth)
        if "batch_size" in self.model_fields_set:
            return self
        size = min(max(examples // self.least_steps, self.batch_size), most)
        return self.model_copy(update={"batch_size": size})
