"""The report of a whole experiment."""

from dataclasses import dataclass

from sbi_lens.population.lenses import image_shape
from sbi_lens.population.mocks import PopulationSimulator
from sbi_lens.population.model import ModelName
from sbi_lens.population.result import SCOPE, PopulationResult, neural_shifts
from sbi_lens.population.truth import example_profiles
from sbi_lens.report.corner_plot import corner_figure
from sbi_lens.report.mock_figures import histogram_figure, profiles_figure, slopes_figure
from sbi_lens.report.page import Picture, Section, Table, render
from sbi_lens.report.population_figures import population_corner
from sbi_lens.report.population_page import CREDIT, checks_section
from sbi_lens.report.population_tables import parameter_table
from sbi_lens.runtime.columns import Columns, n_rows

_COUNTERPARTS = {"base": ("Table 1", "Fig. 7"), "extended": ("Table 2", "Fig. 8")}


@dataclass(frozen=True)
class Experiment:
    title: str
    simulator: PopulationSimulator
    mocks: Columns
    galaxies: Columns  # their true structure
    truths: dict[ModelName, dict[str, float]]
    fits: dict[str, PopulationResult]
    training_lenses: int | None

    @property
    def warnings(self) -> list[str]:
        return [f"{fit.label}: {warning}" for fit in self.fits.values() for warning in fit.warnings]


def population_run_page(experiment: Experiment, calibration: list[str]) -> str:
    fits = list(experiment.fits.values())
    halo = "contracted" if experiment.simulator.contraction else "gNFW"
    lead = [
        f"A mock survey of {n_rows(experiment.mocks):,} lenses with {halo} haloes, and its fits."
    ]
    if experiment.training_lenses:
        lead.append(
            f"The network learned from {experiment.training_lenses:,} other simulated lenses."
        )
    converged = sum(fit.summary["converged"] for fit in fits)
    lead += [
        f"{converged} of {len(fits)} fits converged. Each has its own report under fits/.",
        SCOPE,
    ]

    # The first fit's way of using the images is the main one; others are compared with it.
    main = [fit for fit in fits if fit.options["lensing"] == fits[0].options["lensing"]]
    checked = _labelled([fit for fit in main if not fit.options["ignore_magnification"]] or main)
    sections = [
        *(_model_section(experiment, main, model) for model in experiment.truths),
        _neural_section(fits),
        _lensing_section(experiment, fits),
        checks_section(checked, checked, _compare("Fig. 10")),
        Section("Calibration", [*calibration]),
        _survey_section(experiment),
    ]
    answers = [f"{line} ({main[0].label})" for line in main[0].answers[:1]]
    return render(experiment.title, answers, lead, experiment.warnings, sections, CREDIT)


def _compare(item: str) -> str:
    return f"Compare {item} of Sonnenfeld & Cautun 2021."


def _labelled(fits: list[PopulationResult]) -> dict[str, PopulationResult]:
    """Each fit under the parts of its label that set it apart."""
    parts = [fit.label.split(", ") for fit in fits]
    shared = set.intersection(*map(set, parts)) if len(fits) > 1 else set()
    labels = [
        ", ".join(part for part in label if part not in shared) or "all data" for label in parts
    ]
    return dict(zip(labels, fits, strict=True))


def _neural_section(fits: list[PopulationResult]) -> Section:
    section = Section("Neural against exact")
    for label, shifts in neural_shifts(fits).items():
        rows = [
            ["Shift (sigma)", *(f"{values['shift']:+.2f}" for values in shifts.values())],
            ["Width ratio", *(f"{values['width_ratio']:.2f}" for values in shifts.values())],
        ]
        caption = (
            "Neural minus exact median in units of the exact sigma, and neural over exact width "
            f"({label})."
        )
        section.parts.append(Table(caption, ["", *shifts], rows))
    return section


def _model_section(
    experiment: Experiment, fits: list[PopulationResult], model: ModelName
) -> Section:
    section = Section(f"The {model} model")
    if chosen := [fit for fit in fits if fit.options["model"] == model]:
        labelled, truth = _labelled(chosen), experiment.truths[model]
        table, figure = map(_compare, _COUNTERPARTS[model])
        section.parts.append(parameter_table(labelled, truth, table))
        section.parts.append(
            Picture(f"68% and 95% regions. {figure}", population_corner(labelled, truth))
        )
    return section


def _lensing_section(experiment: Experiment, fits: list[PopulationResult]) -> Section:
    section = Section("What is assumed about the sources")
    for other in (fit for fit in fits if fit.options["lensing"] != fits[0].options["lensing"]):
        alike = [
            fit
            for fit in fits
            if fit.options | {"lensing": None} == other.options | {"lensing": None}
        ]
        if other is alike[-1]:  # once for each group
            labelled, truth = _labelled(alike), experiment.truths[other.options["model"]]
            names: list[str] = [
                name for name in ("mu_dm", "mu_gamma", "log_alpha_sps") if name in other.parameters
            ]
            draws = {label: fit.posterior.draws for label, fit in labelled.items()}
            figure = corner_figure(draws, names or list(other.parameters), truth)
            section.parts.append(parameter_table(labelled, truth))
            section.parts.append(Picture(f"68% and 95% regions. {_compare('Fig. 9')}", figure))
    return section


def _survey_section(experiment: Experiment) -> Section:
    mocks, contraction = experiment.mocks, experiment.simulator.contraction
    asymmetry = image_shape(mocks["theta_1"], -mocks["theta_2"])["asymmetry"]
    histograms = {
        r"$\theta_{\rm E}$ (arcsec)": mocks["true_theta_e"],
        r"$\xi_{\rm asymm}$": asymmetry,
    }
    caption = f"Einstein radii and image asymmetries. {_compare('Figs. 4 and 6')}"
    section = Section("The mock survey", [Picture(caption, histogram_figure(histograms))])
    if contraction:
        profiles = profiles_figure(example_profiles(experiment.simulator.model, contraction))
        caption = (
            "Surface densities for log M200 = 13, log M* = 11.5 and a half-light radius of 7 kpc."
        )
        section.parts.append(Picture(f"{caption} {_compare('Fig. 3')}", profiles))
        slopes = slopes_figure(experiment.galaxies, contraction.concentration)
        caption = (
            "Inner slopes of gNFW fits to the contracted haloes. The line is the concentration "
            "before contraction."
        )
        section.parts.append(Picture(f"{caption} {_compare('Fig. 5')}", slopes))
    return section
