"""A config for anyone's simulator."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from sbi_lens.analyses.calibration_settings import Calibration
from sbi_lens.analyses.custom.simulator import Function, FunctionSimulator, Name
from sbi_lens.inference.priors import Prior, Variable
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.neural.training_settings import Architecture, Density, Schedule, Target
from sbi_lens.runtime.settings import Settings, off_by_default
from sbi_lens.runtime.simulator import MAX_MOCKS, Purpose


class CustomTraining(Architecture, Schedule):
    n_lenses: int = Field(50_000, ge=1000, le=MAX_MOCKS)
    observed: tuple[str, ...] | None = Field(None, min_length=1)  # by default, all outputs
    epochs: int = Field(20, ge=1)
    batch_size: int = Field(128, ge=16)
    learning_rate: float = Field(0.003, gt=0)
    width: int = Field(128, ge=8, le=2048)
    depth: int = Field(2, ge=1, le=16)
    components: int = Field(4, ge=1, le=64)
    density: Density = "flow"
    target: Target = off_by_default("posterior")
    given: tuple[str, ...] = off_by_default(())  # outputs that a likelihood takes as known

    # A step of so small a network costs little more for a large batch.
    cpu_growth: ClassVar[int] = 4
    least_steps: ClassVar[int] = 2500

    @model_validator(mode="before")
    @classmethod
    def _mixture_if_components(cls, values: Any) -> Any:
        if isinstance(values, dict) and "components" in values:
            return {"density": "mixture"} | values
        return values

    @model_validator(mode="after")
    def _check_given(self) -> Self:
        if self.given and self.target != "likelihood":
            raise ValueError('given is for target = "likelihood"')
        return self


class CustomConfig(Settings):
    kind: Literal["custom"] = "custom"
    title: str = "Your own simulator"
    seed: int = Field(0, ge=0)
    code: Function = Field(alias="simulator")
    prior: dict[Name, Variable]
    training: CustomTraining = CustomTraining()
    sampling: Sampling = off_by_default(Sampling())
    calibration: Calibration | None = None

    model_config = Settings.model_config | {"serialize_by_alias": True}

    @model_validator(mode="after")
    def _check_prior(self) -> Self:
        if not Prior(self.prior).free:
            raise ValueError("[prior] needs at least one parameter with a distribution")
        return self

    def section(self, purpose: Purpose) -> CustomTraining:
        return self.training

    def simulator(self, purpose: Purpose) -> FunctionSimulator:
        return FunctionSimulator(**dict(self.code), purpose=purpose, parameters=self.prior)
