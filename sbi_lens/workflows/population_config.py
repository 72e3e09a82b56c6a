"""A config: the model and priors of a fit, and the mocks, training and fits of an experiment."""

import difflib
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from sbi_lens.engine.mcmc import Sampling
from sbi_lens.engine.priors import Variable
from sbi_lens.engine.settings import Settings
from sbi_lens.engine.training_settings import Architecture, Schedule
from sbi_lens.errors import InputError
from sbi_lens.population.fit import Method
from sbi_lens.population.mocks import Contraction, Observing, PopulationSimulator
from sbi_lens.population.model import (
    LIGHT,
    HyperPrior,
    Lensing,
    MagnificationLimit,
    Model,
    ModelName,
)

Purpose = Literal["survey", "training"]
MAX_MOCKS = 10**10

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
        if self.halo == "contracted" and (unused := set(self.truth) - {*LIGHT, "log_alpha_sps"}):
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
        parts = [
            self.method,
            self.model,
            self.lensing,
            "no-magnification" * self.ignore_magnification,
        ]
        return "-".join(filter(None, parts))


class Config(Settings):
    title: str = "Lens population"
    seed: int = Field(0, ge=0)
    model: Model = Model()
    prior: HyperPrior = HyperPrior()
    sampling: Sampling = Sampling()
    survey: Survey = Survey()
    training: Training | None = None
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


ConfigLike = Config | str | Path | None


def load_config(source: ConfigLike, seed: int | None = None) -> Config:
    """A config from a TOML file or a built-in name; with None, the defaults."""
    if source is None or isinstance(source, Config):
        config = source or Config()
    else:
        config = validate(Config, _read_toml(source), source)
    if seed is not None:
        config = config.model_copy(
            update={"seed": validate(Config, {"seed": seed}, "options").seed}
        )
    return config


def validate(kind: type[Settings], values: dict[str, Any], origin: object) -> Any:
    """Settings from values, or an error that names each wrong key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(f"{origin}: {_explain(e)}" for e in error.errors())) from None


def _read_toml(source: str | Path) -> dict[str, Any]:
    built_in = {f.name.removesuffix(".toml"): f for f in (files("sbi_lens") / "configs").iterdir()}
    file = Path(source) if Path(source).is_file() else built_in.get(str(source))
    if file is None:
        raise InputError(
            f"{source} is neither a file nor a built-in config: {', '.join(sorted(built_in))}."
        )
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{source} is not valid TOML in UTF-8: {error}.") from None


def _explain(error: Any) -> str:
    path = [str(part) for part in error["loc"] if not str(part).startswith("<")]
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        sections = (Config, Model, HyperPrior, Sampling, Survey, Contraction, Training, FitOptions)
        keys = {key for section in sections for key in section.model_fields}
        close = difflib.get_close_matches(path[-1].lower(), keys - {path[-1]}, n=1, cutoff=0.7)
        message = f"unknown key. Did you mean {close[0]}?" if close else "unknown key here"
    return f"{'.'.join(path)}: {message}"
