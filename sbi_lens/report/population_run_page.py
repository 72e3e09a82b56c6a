"""The report of a whole experiment."""

from dataclasses import dataclass

from sbi_lens.population.lenses import image_shape
from sbi_lens.population.mocks import PopulationSimulator
from sbi_lens.population.model import ModelName
from sbi_lens.population.result import ANSWERS, PopulationResult, neural_shifts
from sbi_lens.population.selection.forecast import Forecast
from sbi_lens.population.surveys.image_errors import Misses
from sbi_lens.population.surveys.simulator import SurveySimulator
from sbi_lens.population.truth import example_profiles
from sbi_lens.report.corner_plot import corner_figure
from sbi_lens.report.mock_figures import (
    histogram_figure,
    misses_figure,
    profiles_figure,
    slopes_figure,
)
from sbi_lens.report.page import Picture, Section, Table, render
from sbi_lens.report.population_figures import population_corner
from sbi_lens.report.population_page import checks_section, credit, selection_section
from sbi_lens.report.population_tables import parameter_table
from sbi_lens.runtime.columns import Columns, n_rows

_MASSES = {"gnfw": "gNFW haloes", "contracted": "contracted haloes", "power-law": "power laws"}
_COUNTERPARTS = {"base": ("Table 1", "Fig. 7"), "extended": ("Table 2", "Fig. 8")}


@dataclass(frozen=True)
class Experiment:
    title: str
    simulator: PopulationSimulator | SurveySimulator
    mocks: Columns
    galaxies: Columns  # their true structure
    truths: dict[ModelName, dict[str, float]]
    fits: dict[str, PopulationResult]
    training_lenses: int | None
    forecast: Forecast | None
    images: dict[str, Misses] | None  # if the survey was drawn and its images fitted

    @property
    def as_in_paper(self) -> bool:
        return isinstance(self.simulator, PopulationSimulator)

    @property
    def notes(self) -> list[str]:
        lines, n = [], n_rows(self.mocks)
        if survey := self.forecast:
            lines.append(
                f"A survey of {survey.area:,g} square degrees, to a depth of {survey.depth:g} at a "
                f"resolution of {survey.resolution:g} arcsec: {n:,} lenses, or "
                f"{n / survey.area:.2g} a square degree."
            )
        if self.images:
            ring, slope = (self.images[name].summary for name in ("theta_e", "gamma"))
            lines.append(
                f"{ring['n_lenses']:,} of {n:,} image fits are ok. Against the true stars and "
                f"haloes, their power laws are off by {ring['bias']:+.4f} ± {ring['bias_err']:.4f} "
                f"arcsec in the Einstein radius, and by {slope['bias']:+.3f} ± "
                f"{slope['bias_err']:.3f} in the slope."
            )
        return lines

    def pulls(self, fit: PopulationResult) -> dict[str, float]:
        """Median minus truth, over the error on the truth's side."""
        truth, found = self.truths[fit.options["model"]], {}
        for name, values in ((k, v) for k, v in fit.parameters.items() if k in truth):
            miss = values["median"] - truth[name]
            found[name] = miss / abs(values["median"] - values["lower" if miss > 0 else "upper"])
        return found

    def compare(self, item: str) -> str:
        return f"Compare {item} of Sonnenfeld & Cautun 2021." if self.as_in_paper else ""

    @property
    def warnings(self) -> list[str]:
        return [f"{fit.label}: {warning}" for fit in self.fits.values() for warning in fit.warnings]


def population_run_page(experiment: Experiment, calibration: list[str]) -> str:
    fits = list(experiment.fits.values())
    simulator = experiment.simulator
    mass = "contracted" if getattr(simulator, "contraction", None) else simulator.model.mass
    lead = [
        f"A mock survey of {n_rows(experiment.mocks):,} lenses with {_MASSES[mass]}, and its fits.",
        *experiment.notes,
    ]
    if experiment.training_lenses:
        lead.append(
            f"The network learned from {experiment.training_lenses:,} other simulated lenses."
        )
    converged = sum(fit.summary["converged"] for fit in fits)
    lead += [
        f"{converged} of {len(fits)} fits converged. Each has its own report under fits/.",
        *(f"{fit.scope} ({fit.label})" for fit in {fit.describes: fit for fit in fits}.values()),
    ]

    # The first fit's way of using the images is the main one; others are compared with it.
    main = [fit for fit in fits if fit.options["lensing"] == fits[0].options["lensing"]]
    checked = _labelled([fit for fit in main if not fit.options["ignore_magnification"]] or main)
    sections = [
        *(_model_section(experiment, main, model) for model in experiment.truths),
        selection_section(main[0], None),
        _images_section(experiment),
        _neural_section(fits),
        _lensing_section(experiment, fits),
        checks_section(checked, checked, experiment.compare("Fig. 10")),
        Section("Calibration", [*calibration]),
        _survey_section(experiment),
    ]
    answers = [f"{line} ({main[0].label})" for line in main[0].answers[:1]]
    return render(experiment.title, answers, lead, experiment.warnings, sections, credit(main[0]))


def _labelled(fits: list[PopulationResult]) -> dict[str, PopulationResult]:
    """Each fit under the parts of its label that set it apart."""
    parts = [fit.label.split(", ") for fit in fits]
    shared = set.intersection(*map(set, parts)) if len(fits) > 1 else set()
    labels = [
        ", ".join(part for part in label if part not in shared) or "all data" for label in parts
    ]
    return dict(zip(labels, fits, strict=True))


def _images_section(experiment: Experiment) -> Section:
    if not experiment.images:
        return Section("The image fits")
    caption = (
        "What the power-law model of each image measured, with its prior taken out, against the "
        "true stars and halo. images/report.html shows every lens."
    )
    return Section("The image fits", [Picture(caption, misses_figure(experiment.images))])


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
        table, figure = map(experiment.compare, _COUNTERPARTS[model])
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
            names: list[str] = [name for name in ANSWERS if name in other.parameters]
            draws = {label: fit.posterior.draws for label, fit in labelled.items()}
            figure = corner_figure(draws, names or list(other.parameters), truth)
            section.parts.append(parameter_table(labelled, truth))
            section.parts.append(
                Picture(f"68% and 95% regions. {experiment.compare('Fig. 9')}", figure)
            )
    return section


def _survey_section(experiment: Experiment) -> Section:
    mocks, contraction = experiment.mocks, getattr(experiment.simulator, "contraction", None)
    histograms, shown = {r"$\theta_{\rm E}$ (arcsec)": mocks["true_theta_e"]}, "image asymmetries"
    if "theta_1" in mocks:
        histograms[r"$\xi_{\rm asymm}$"] = image_shape(mocks["theta_1"], -mocks["theta_2"])[
            "asymmetry"
        ]
    else:
        histograms[r"$z_{\rm source}$"], shown = mocks["true_z_source"], "source redshifts"
    caption = f"Einstein radii and {shown}. {experiment.compare('Figs. 4 and 6')}"
    section = Section("The mock survey", [Picture(caption, histogram_figure(histograms))])
    if contraction:
        profiles = profiles_figure(example_profiles(experiment.simulator.model, contraction))
        caption = (
            "Surface densities for log M200 = 13, log M* = 11.5 and a half-light radius of 7 kpc."
        )
        section.parts.append(Picture(f"{caption} {experiment.compare('Fig. 3')}", profiles))
        slopes = slopes_figure(experiment.galaxies, contraction.concentration)
        caption = (
            "Inner slopes of gNFW fits to the contracted haloes. The line is the concentration "
            "before contraction."
        )
        section.parts.append(Picture(f"{caption} {experiment.compare('Fig. 5')}", slopes))
    return section
