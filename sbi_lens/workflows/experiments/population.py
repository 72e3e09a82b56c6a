"""An experiment on a catalogue."""

from sbi_lens.analyses.catalogues.config import Config
from sbi_lens.io.catalogue import store_as_csv
from sbi_lens.io.results import load_as_result
from sbi_lens.io.run_layout import CATALOGUE, SURVEY, fit_folder
from sbi_lens.population.result import PopulationResult, neural_shifts
from sbi_lens.population.truth import true_galaxies, true_hyper
from sbi_lens.report.population_run_page import Experiment, population_run_page
from sbi_lens.runtime.progress import log
from sbi_lens.workflows.experiments.folder import RunFolder, RunResult
from sbi_lens.workflows.fit_population import fit_population
from sbi_lens.workflows.simulate import simulate


def run_population(settings: Config, folder: RunFolder) -> RunResult:
    log(f"Simulating the survey of {settings.survey.n_lenses:,} lenses")
    survey = simulate(settings, out=folder.place(SURVEY), purpose="survey", device=folder.device)
    if not (folder.path / CATALOGUE).exists():
        folder.output.write(CATALOGUE, store_as_csv(folder.path / SURVEY))
    estimator, fits = folder.trained(settings), {}
    for options in settings.fits:
        path = folder.path / fit_folder(options.name)
        if not folder.has_result(fit_folder(options.name)):
            log(f"Fitting {options.name}")
            fit_population(
                survey.path,
                out=path,
                config=settings,
                estimator=estimator if options.method == "neural" else None,
                **dict(options) | folder.here,
            )
        fits[options.name] = load_as_result(PopulationResult, path)

    simulator, mocks = settings.simulator("survey"), survey.read()
    galaxies = true_galaxies(simulator, mocks)
    truths = {
        options.model: true_hyper(simulator, galaxies, options.model) for options in settings.fits
    }
    trained = settings.training.n_lenses if settings.training else None
    experiment = Experiment(settings.title, simulator, mocks, galaxies, truths, fits, trained)
    shifts = neural_shifts(list(fits.values()))
    summary = {
        "n_lenses": survey.n_rows,
        "truth": truths,
        "fits": {name: fit.parameters for name, fit in fits.items()},
        "neural_shifts": shifts,
        "warnings": experiment.warnings,
    }
    calibration = folder.calibrated(settings, estimator)
    folder.finish(population_run_page(experiment, calibration), summary)
    findings = [str(fit) for fit in fits.values()]
    for label, found in shifts.items():
        rows = [f"  {name:<15}{values['shift']:+6.2f}" for name, values in found.items()]
        findings.append("\n".join([f"Shift from the exact fit, in sigma ({label})", *rows]))
    return RunResult(folder.path, fits, findings + calibration)
