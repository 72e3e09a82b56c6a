"""An experiment on images."""

from sbi_lens.analyses.images.config import ImageConfig
from sbi_lens.cosmography.result import LensResult
from sbi_lens.io.results import load_as_result
from sbi_lens.io.run_layout import fit_folder, survey_store
from sbi_lens.report.image_run_page import image_run_page
from sbi_lens.runtime.progress import log
from sbi_lens.workflows.experiments.folder import RunFolder, RunResult
from sbi_lens.workflows.fit_images import fit_images
from sbi_lens.workflows.simulate import simulate


def run_experiment(settings: ImageConfig, folder: RunFolder) -> RunResult:
    estimator, fits, labelled = folder.trained(settings), {}, {}
    for options in settings.fits:
        seen = settings.seen_as(options)
        exposure = seen.instrument.exposure
        label = (
            f"{options.method}, {f'{exposure:g}' if isinstance(exposure, float) else exposure} s"
        )
        path = folder.path / fit_folder(options.name)
        if not folder.has_result(fit_folder(options.name)):
            log(f"Simulating and fitting {settings.survey.n_lenses:,} lenses: {label}")
            survey = simulate(
                seen,
                out=folder.place(survey_store(options.exposure)),
                purpose="survey",
                device=folder.device,
            )
            fit_images(
                survey.path,
                out=path,
                config=settings,
                method=options.method,
                estimator=estimator,
                **folder.spread,
            )
        fits[options.name] = labelled[label] = load_as_result(LensResult, path)

    truth = settings.survey.h0
    warnings = [
        f"{label}: {warning}" for label, fit in labelled.items() for warning in fit.warnings
    ]
    summary = {
        "n_lenses": settings.survey.n_lenses,
        "truth": {"h0": truth},
        "fits": {name: fit.parameters for name, fit in fits.items()},
        "metrics": {name: fit.summary.get("metrics") for name, fit in fits.items()},
        "warnings": warnings,
    }
    calibration = folder.calibrated(settings, estimator)
    folder.finish(image_run_page(settings.title, labelled, truth, warnings, calibration), summary)
    return RunResult(
        folder.path, fits, [f"{label}\n{fit}" for label, fit in labelled.items()] + calibration
    )
