"""An experiment on a catalogue."""

from sbi_lens.analyses.catalogues.config import Config
from sbi_lens.analyses.catalogues.truth import survey_truth
from sbi_lens.io.catalogue import store_as_csv
from sbi_lens.io.image_fits import read_image_fit
from sbi_lens.io.results import load_as_result
from sbi_lens.io.run_layout import CATALOGUE, SURVEY, fit_folder
from sbi_lens.population.result import PopulationResult, neural_shifts
from sbi_lens.population.surveys.image_errors import image_errors
from sbi_lens.population.surveys.simulator import SurveySimulator
from sbi_lens.report.population_run_page import Experiment, population_run_page
from sbi_lens.runtime.progress import log
from sbi_lens.workflows.experiments.folder import RunFolder, RunResult
from sbi_lens.workflows.fit_population import fit_population
from sbi_lens.workflows.simulate import simulate


def run_experiment(settings: Config, folder: RunFolder) -> RunResult:
    simulator = settings.simulator("survey")
    log(f"Simulating the survey of {settings.section('survey').n_lenses:,} lenses")
    survey = simulate(settings, out=folder.place(SURVEY), purpose="survey", device=folder.device)
    if not (folder.path / CATALOGUE).exists():
        folder.output.write(CATALOGUE, store_as_csv(folder.path / SURVEY))
    estimator, fits, mocks = folder.trained(settings), {}, survey.read()
    source, images = survey.path, None
    if settings.cutouts:
        from sbi_lens.workflows.experiments.cutouts import fit_cutouts

        assert isinstance(simulator, SurveySimulator)
        source = fit_cutouts(settings, simulator, mocks, folder)
        images = image_errors(read_image_fit(source, None, settings.model).table, mocks)
    for options in settings.fits:
        path = folder.path / fit_folder(options.name)
        if not folder.has_result(fit_folder(options.name)):
            log(f"Fitting {options.name}")
            fit_population(
                source,
                out=path,
                config=settings,
                estimator=estimator if options.method == "neural" else None,
                **dict(options) | folder.here,
            )
        fits[options.name] = load_as_result(PopulationResult, path)

    known = {fit.model: survey_truth(simulator, mocks, fit.model) for fit in settings.fits}
    galaxies, truths = known[settings.fits[0].model][0], {k: v[1] for k, v in known.items()}
    trained = settings.training.n_lenses if settings.training else None
    experiment = Experiment(
        settings.title, simulator, mocks, galaxies, truths, fits, trained, settings.forecast, images
    )
    shifts = neural_shifts(list(fits.values()))
    summary = {
        "n_lenses": survey.n_rows,
        "truth": truths,
        "fits": {name: fit.parameters for name, fit in fits.items()},
        "describes": {name: fit.describes for name, fit in fits.items()},
        "neural_shifts": shifts,
        **({"image_fits": {k: v.summary for k, v in images.items()}} if images else {}),
        "warnings": experiment.warnings,
    }
    calibration = folder.calibrated(settings, estimator)
    folder.finish(population_run_page(experiment, calibration), summary)
    findings = [*experiment.notes, *map(str, fits.values())]
    for fit in fits.values():
        pulls = experiment.pulls(fit)
        truth = truths[fit.options["model"]]
        rows = [f"  {name:<24}{truth[name]:8.3f}{pull:+7.1f}" for name, pull in pulls.items()]
        findings.append(
            "\n".join([f"The truth, and the fit's distance from it in sigma ({fit.label})", *rows])
        )
    for label, found in shifts.items():
        rows = [f"  {name:<24}{values['shift']:+6.2f}" for name, values in found.items()]
        findings.append("\n".join([f"Shift from the exact fit, in sigma ({label})", *rows]))
    return RunResult(folder.path, fits, findings + calibration)
