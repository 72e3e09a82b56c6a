"""A config for catalogues: the model and priors of a fit, and the stages of an experiment."""

import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from sbi_lens.analyses.calibration_settings import Calibration
from sbi_lens.analyses.catalogues.cutouts import Cutouts
from sbi_lens.errors import InputError
from sbi_lens.inference.priors import Variable
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.io.parents import load_parent
from sbi_lens.io.run_layout import fit_name
from sbi_lens.neural.training_settings import Architecture, Schedule
from sbi_lens.population.galaxies import Population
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
from sbi_lens.population.priors import CataloguePrior
from sbi_lens.population.selection.forecast import Forecast
from sbi_lens.population.selection.settings import ParentSettings, SelectionSettings
from sbi_lens.population.surveys.simulator import Measuring, SurveySimulator
from sbi_lens.runtime.settings import Settings, off_by_default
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
# Round values, near those of Sonnenfeld 2024 and 2025.
_OTHER_TRUTH = {
    **{"mu_m5": 11.45, "beta_m5": 0.6, "xi_m5": -0.1, "sigma_m5": 0.06},
    **{"mu_slope": 2.0, "beta_slope": 0.0, "xi_slope": -0.6, "sigma_slope": 0.15},
    **{"mu_m200": 13.0, "beta_m200": 1.5, "sigma_m200": 0.2, "contraction_efficiency": 0.5},
    **{"mu_sigma_v": 2.39, "beta_sigma_v": 0.28, "xi_sigma_v": -0.35, "nu_sigma_v": 0.1},
    **{"sigma_sigma_v": 0.035, "mu_z_source": 1.5, "sigma_z_source": 0.6},
    **{"source_radius": 0.1, "theta_0": 0.6, "log_a": 1.0},
}


class _Mocks(Observing, Measuring):
    min_magnification: MagnificationLimit | None = None  # by default the model's, or else 1


class Survey(_Mocks):
    """Mock lenses of one population."""

    n_lenses: int = Field(1000, ge=1, le=MAX_MOCKS)
    halo: Literal["gnfw", "contracted"] = "gnfw"
    truth: dict[str, float] = Field(default_factory=dict)
    contraction: Contraction = Contraction()

    @model_validator(mode="after")
    def _check_halo(self) -> Self:
        CataloguePrior.model_validate(self.truth)
        if self.images and self.theta_e_err:
            raise ValueError("theta_e_err needs images = false")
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
    scored_surveys: int = off_by_default(0, ge=0, le=20_000)  # whose exact scores it learns last

    @model_validator(mode="after")
    def _check_hyper(self) -> Self:
        CataloguePrior.model_validate(self.hyper)
        return self


class FitOptions(Settings):
    method: Method = "exact"
    model: ModelName = "extended"
    lensing: Lensing | None = None  # None: chosen from the catalogue and the selection
    ignore_magnification: bool = False
    ignore_selection: bool = off_by_default(False)

    @property
    def name(self) -> str:
        return fit_name(dict(self))


class Config(Settings):
    kind: ClassVar[str] = "catalogues"  # which its files leave out

    title: str = "Lens population"
    seed: int = Field(0, ge=0)
    model: Model = Model()
    prior: CataloguePrior = CataloguePrior()
    parent: ParentSettings | None = off_by_default(None)
    selection: SelectionSettings | None = off_by_default(None)
    sampling: Sampling = Sampling()
    survey: Survey = Survey()
    forecast: Forecast | None = off_by_default(None)
    cutouts: Cutouts | None = off_by_default(None)
    training: Training | None = None
    calibration: Calibration | None = Field(None, exclude_if=lambda value: value is None)
    fits: tuple[FitOptions, ...] = Field((FitOptions(),), min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _turn_off(cls, values: Any) -> Any:
        """`selection = false` undoes the selection of a config that this one extends."""
        if isinstance(values, dict) and values.get("selection") is False:
            return values | {"selection": None, "parent": None}
        return values

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if self.selection and not self.parent:
            raise ValueError("[selection] needs a [parent]: the galaxies that were searched")
        if self.forecast and (not self.parent or self.parent.table):
            raise ValueError("[forecast] needs a [parent] that is given by its formula")
        if self.cutouts and self.model.mass == "power-law":
            raise ValueError('[cutouts] shows stars in a halo: model.mass cannot be "power-law"')
        if self._stated_selection and self.model.dispersions == "unused":
            selection = self._stated_selection
            if selection.finding == "dispersion" or selection.dispersion_plane:
                raise ValueError('this selection needs dispersions, which cannot be "unused"')
        return self

    @property
    def _stated_selection(self) -> SelectionSettings | None:
        return (self.selection or SelectionSettings()) if self.parent else None

    def population(self, ignore_selection: bool = False) -> Population:
        if ignore_selection or not self.parent:
            return Population(self.model)
        return Population(self.model, load_parent(self.parent, self.model), self._stated_selection)

    def section(self, purpose: Purpose) -> Survey | Training:
        if purpose != "survey":
            return self.training or Training()
        if not self.forecast or "n_lenses" in self.survey.model_fields_set:
            return self.survey
        simulator = self._any_simulator("survey", self.survey)
        found = self.forecast.lens_yield(simulator.population, simulator.typical, simulator.truth)
        if not found:
            raise InputError("The survey of [forecast] would find no lens.")
        return self.survey.model_copy(update={"n_lenses": found})

    def simulator(self, purpose: Purpose) -> PopulationSimulator | SurveySimulator:
        section = self.survey if purpose == "survey" else self.training or Training()
        limit = section.min_magnification or self.model.min_magnification or 1.0
        unlike_paper = self.model.mass != "gnfw" or self.model.halo_follows == "true"
        if unlike_paper or section.lenses_have or not section.images or self.parent or self.cutouts:
            return self._any_simulator(purpose, section)
        values = (
            _PAPER_POPULATION | section.truth
            if isinstance(section, Survey)
            else dict(self.prior) | section.hyper
        )
        contracted = purpose == "survey" and self.survey.halo == "contracted"
        return PopulationSimulator(
            purpose=purpose,
            model=self.model,
            hyper=HyperPrior(**{k: v for k, v in values.items() if k in HyperPrior.model_fields}),
            observing=_part(Observing, section),
            min_magnification=limit,
            contraction=self.survey.contraction if contracted else None,
        )

    def _any_simulator(self, purpose: Purpose, section: Survey | Training) -> SurveySimulator:
        survey, have = isinstance(section, Survey), section.lenses_have
        population = self.population(ignore_selection=not survey)
        check_model(population, have)
        if isinstance(section, Survey):
            if section.halo == "contracted":
                raise InputError(
                    'survey.halo = "contracted" is only for the paper\'s kind of survey. Set '
                    'mass = "contracted" and contraction = "simulated" under [model].'
                )
            values = dict(CataloguePrior()) | _PAPER_POPULATION | _OTHER_TRUTH
            values |= (self.forecast.truth if self.forecast else {}) | section.truth
            if self.forecast or self.parent:  # a value that every fit takes as known is true
                fixed = {k: v for k, v in self.prior if isinstance(v, float)}
                values |= {k: v for k, v in fixed.items() if k not in section.truth}
        else:
            values = dict(self.prior) | section.hyper
        limit = section.min_magnification or self.model.min_magnification
        table = self.parent and self.parent.table
        return SurveySimulator(
            purpose=purpose,
            model=self.model.model_copy(update={"min_magnification": limit}),
            hyper={name: values[name] for name in population.parameters(have)},
            observing=_part(Observing, section),
            measuring=_part(Measuring, section),
            selection=self._stated_selection,
            parent=self.parent if survey else None,
            parent_crc32=zlib.crc32(Path(table).read_bytes()) if table and survey else 0,
            galaxies=population.parent,
        )


def check_model(population: Population, lenses_have: Collection[str]) -> None:
    """Refuses what only the paper's kind of lens can have, and a selection that lacks its data."""
    model, selection = population.model, population.selection
    for key, column in (("theta_err", "theta_e_err"), ("log_r_eff_err", "")):
        if getattr(model, key):
            remedy = f" Give each lens a {column} instead." if column else ""
            raise InputError(
                f"model.{key} is only for the paper's model and its kind of lens.{remedy}"
            )
    needs = selection and (selection.finding == "dispersion" or selection.dispersion_plane)
    if needs and "sigma_v" not in lenses_have:
        raise InputError(
            "The config's [selection] rests on velocity dispersions, and no lens has one. Give "
            "column sigma_v, or for mocks sigma_v_err under [survey]."
        )


def _part[Part: Settings](kind: type[Part], section: Settings) -> Part:
    return kind(**{name: getattr(section, name) for name in kind.model_fields})
