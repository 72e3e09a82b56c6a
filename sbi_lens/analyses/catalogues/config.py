"""A config for catalogues: the model and priors of a fit, and the stages of an experiment."""

from typing import Literal, Self

from pydantic import Field, model_validator

from sbi_lens.analyses.calibration_settings import Calibration
from sbi_lens.inference.priors import Variable
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.io.run_layout import fit_name
from sbi_lens.neural.training_settings import Architecture, Schedule
from sbi_lens.population.mocks import Contraction, Observing, PopulationSimulator
from sbi_lens.population.model import (
    LIGHT,
    HyperPrior,
    Lensing,
    MagnificationLimit,
    Method,
    Model,
    ModelName,
)
from sbi_lens.runtime.settings import Settings
from sbi_lens.runtime.simulator import MAX_MOCKS, Purpose

# Section 3 and the "Truth" column of Table 2 in Sonnenfeld & Cautun 2021.
_PAPER_POPULATION = {
    "mu_dm": 11.05,
    "beta_dm": 0.6,
    "xi_dm": -0.21,
    "sigma_dm": 0.06,
    "mu_gamma": 1.47,
    "beta_gamma": -0.41,
    "xi_gamma": -0.34,
    "sigma_gamma": 0.06,
    "log_alpha_sps": 0.1,
    "mu_mstar": 11.4,
    "sigma_mstar": 0.3,
    "mu_reff": 1.0,
    "beta_reff": 0.8,
    "sigma_reff": 0.15,
}


class _Mocks(Observing):
    min_magnification: MagnificationLimit | None = None  # by default the model's, or else 1


class Survey(_Mocks):
    """Mock lenses of one population."""

    n_lenses: int = Field(1000, ge=1, le=MAX_MOCKS)
    halo: Literal["gnfw", "contracted"] = "gnfw"
    truth: dict[str, float] = Field(default_factory=dict)
    contraction: Contraction = Contraction()

    @model_validator(mode="after")
    def _check_halo(self) -> Self:
        HyperPrior.model_validate(self.truth)
        if self.halo == "gnfw" and self.contraction != Contraction():
            raise ValueError('[survey.contraction] needs halo = "contracted"')
        if self.halo == "contracted" and (
            unused := set(self.truth) - {*LIGHT, "log_alpha_sps", "sigma_alpha"}
        ):
            raise ValueError(
                f"{min(unused)} has no effect on contracted haloes: see [survey.contraction]"
            )
        return self


class Training(_Mocks, Architecture, Schedule):
    """Mock lenses with hyper-parameters of their own, and the network that learns from them."""

    n_lenses: int = Field(2_000_000, ge=1000, le=MAX_MOCKS)
    hyper: dict[str, Variable] = Field(default_factory=dict)  # drawn from these, not from the prior

    @model_validator(mode="after")
    def _check_hyper(self) -> Self:
        HyperPrior.model_validate(self.hyper)
        return self


class FitOptions(Settings):
    method: Method = "exact"
    model: ModelName = "extended"
    lensing: Lensing | None = None  # None: chosen from the catalogue and the selection
    ignore_magnification: bool = False

    @property
    def name(self) -> str:
        return fit_name(dict(self))


class Config(Settings):
    title: str = "Lens population"
    seed: int = Field(0, ge=0)
    model: Model = Model()
    prior: HyperPrior = HyperPrior()
    sampling: Sampling = Sampling()
    survey: Survey = Survey()
    training: Training | None = None
    calibration: Calibration | None = Field(None, exclude_if=lambda value: value is None)
    fits: tuple[FitOptions, ...] = Field((FitOptions(),), min_length=1)

    def section(self, purpose: Purpose) -> Survey | Training:
        return self.survey if purpose == "survey" else self.training or Training()

    def simulator(self, purpose: Purpose) -> PopulationSimulator:
        section = self.section(purpose)
        if isinstance(section, Survey):
            hyper = HyperPrior.model_validate(_PAPER_POPULATION | section.truth)
        else:
            hyper = self.prior.model_copy(update=section.hyper)
        observing = {name: getattr(section, name) for name in Observing.model_fields}
        limit = section.min_magnification or self.model.min_magnification or 1.0
        contracted = purpose == "survey" and self.survey.halo == "contracted"
        return PopulationSimulator(
            purpose=purpose,
            model=self.model,
            hyper=hyper,
            observing=Observing(**observing),
            min_magnification=limit,
            contraction=self.survey.contraction if contracted else None,
        )
