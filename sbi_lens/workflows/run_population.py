"""A whole experiment, stage by stage. Run again, it resumes."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from sbi_lens.engine.devices import resolve_device
from sbi_lens.engine.files import check_writable, read_json, write_json, write_text
from sbi_lens.engine.formats import check_header, header
from sbi_lens.engine.progress import log
from sbi_lens.errors import InputError
from sbi_lens.population.result import PopulationResult, neural_shifts
from sbi_lens.population.truth import true_galaxies, true_hyper
from sbi_lens.report.run_page import Experiment, run_page
from sbi_lens.workflows.catalogue import MAX_LENSES, read_catalogue
from sbi_lens.workflows.config import Config, ConfigLike, load_config
from sbi_lens.workflows.fit_population import fit_population
from sbi_lens.workflows.results import REPORT, RUN_RECORD, SUMMARY, load_result, versions
from sbi_lens.workflows.simulate import simulate

_SURVEY, _CATALOGUE, _TRAINING = "survey.zarr", "catalogue.csv", "training.zarr"
_ESTIMATOR, _FITS = "estimator.safetensors", "fits"
_OWN = (_SURVEY, _CATALOGUE, _TRAINING, _ESTIMATOR, _FITS, REPORT, SUMMARY)


@dataclass(frozen=True)
class RunResult:
    path: Path
    fits: dict[str, PopulationResult]

    def __str__(self) -> str:
        parts = [str(fit) for fit in self.fits.values()]
        for label, shifts in neural_shifts(list(self.fits.values())).items():
            rows = [f"  {name:<15}{values['shift']:+6.2f}" for name, values in shifts.items()]
            parts.append("\n".join([f"Shift from the exact fit, in sigma ({label})", *rows]))
        return "\n\n".join([*parts, f"Open the report of the whole run: {self.path / REPORT}"])


def run(
    config: ConfigLike,
    *,
    out: str | Path | None = None,
    seed: int | None = None,
    workers: int | None = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> RunResult:
    """Simulate a survey, train if the config has [training], run its fits, and write one report.

    `out` defaults to runs/NAME, after the config.
    """
    settings = load_config(config, seed)
    resolve_device(device)
    if settings.survey.n_lenses > MAX_LENSES:
        raise InputError(f"survey.n_lenses is above {MAX_LENSES:,}, the most that a fit takes.")
    name = Path(config).stem if isinstance(config, str | Path) else "experiment"
    folder = Path(out) if out else Path("runs") / name
    _claim(folder, settings, overwrite)

    log(f"Simulating the survey of {settings.survey.n_lenses:,} lenses")
    survey = simulate(settings, out=folder / _SURVEY, purpose="survey", device=device)
    if not (folder / _CATALOGUE).exists():
        write_text(
            folder / _CATALOGUE,
            read_catalogue(survey.path).table.to_csv(index=False, lineterminator="\n"),
        )
    if settings.training and not (folder / _ESTIMATOR).exists():
        from sbi_lens.workflows.train import train

        log(f"Simulating {settings.training.n_lenses:,} lenses to train on")
        store = simulate(
            settings, out=folder / _TRAINING, purpose="training", workers=workers, device=device
        )
        log(
            str(
                train(settings, store.path, out=folder / _ESTIMATOR, workers=workers, device=device)
            )
        )

    fits = {}
    for options in settings.fits:
        path = folder / _FITS / options.name
        if not (path / SUMMARY).exists():
            log(f"Fitting {options.name}")
            estimator = (
                folder / _ESTIMATOR if settings.training and options.method == "neural" else None
            )
            fit_population(
                folder / _SURVEY,
                out=path,
                config=settings,
                estimator=estimator,
                workers=workers,
                device=device,
                overwrite=True,
                **dict(options),
            )
        fits[options.name] = load_result(path)

    simulator, mocks = settings.simulator("survey"), survey.read()
    galaxies = true_galaxies(simulator, mocks)
    truths = {
        options.model: true_hyper(simulator, galaxies, options.model) for options in settings.fits
    }
    trained = settings.training.n_lenses if settings.training else None
    experiment = Experiment(settings.title, simulator, mocks, galaxies, truths, fits, trained)
    write_text(folder / REPORT, run_page(experiment))
    summary = {
        "n_lenses": survey.n_rows,
        "truth": truths,
        "fits": {name: fit.parameters for name, fit in fits.items()},
        "neural_shifts": neural_shifts(list(fits.values())),
        "warnings": experiment.warnings,
        "versions": versions(),
    }
    write_json(folder / SUMMARY, header("run") | summary)
    return RunResult(folder, fits)


def _claim(folder: Path, settings: Config, overwrite: bool) -> None:
    """Makes sure that all this run will find in the folder is its own."""
    if (folder / RUN_RECORD).exists():
        record = read_json(folder / RUN_RECORD)
        check_header(record, "run", folder)
        if overwrite:
            for path in (folder / name for name in _OWN):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        elif record["settings"] != settings.model_dump(mode="json"):
            raise InputError(
                f"{folder} holds a run with other settings. Choose another --out, or replace "
                "it with --overwrite."
            )
    elif found := [name for name in _OWN if (folder / name).exists()]:
        raise InputError(f"{folder} holds {found[0]}, which no run made. Choose another --out.")
    check_writable(folder / RUN_RECORD, overwrite=True)
    write_json(folder / RUN_RECORD, header("run") | {"settings": settings.model_dump(mode="json")})
