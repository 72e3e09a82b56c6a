"""A catalogue or store to the posterior of its population and of each lens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sbi_lens.analyses.catalogues.config import Config, FitOptions
from sbi_lens.analyses.estimators import estimator_path, load_estimator
from sbi_lens.analyses.loading import ConfigLike, load_as, validate
from sbi_lens.analyses.unused import name_unused
from sbi_lens.errors import InputError
from sbi_lens.inference.results import OK
from sbi_lens.io.catalogue import Catalogue, read_catalogue
from sbi_lens.io.results import CHECKS, FILES, save_result, versions
from sbi_lens.io.tables import TableLike
from sbi_lens.population.cautions import cautions, lensing_cautions, unused_cells
from sbi_lens.population.checks import predictive_checks
from sbi_lens.population.fit import PopulationFitter
from sbi_lens.population.lenses import physical
from sbi_lens.population.model import TRENDS, Lensing, Method, Model, ModelName, beyond_the_grid
from sbi_lens.population.result import PopulationResult
from sbi_lens.report.population_page import population_page
from sbi_lens.runtime.devices import resolve_device, torch_threads
from sbi_lens.runtime.formats import header
from sbi_lens.runtime.random import Random
from sbi_lens.workflows.outputs import claim_folder, earlier


def fit_population(
    source: TableLike,
    *,
    out: str | Path,
    config: ConfigLike = None,
    method: Method = "exact",
    model: ModelName = "extended",
    lensing: Lensing | None = None,
    ignore_magnification: bool = False,
    estimator: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    seed: int | None = None,
    workers: int | None = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> PopulationResult:
    """Fit a file, a store, or a pandas or astropy table, and write the result folder `out`.

    `columns` maps our column names to the table's, and `workers` is the number of threads.
    """
    settings, target, folder = load_as(Config, config, seed), resolve_device(device), Path(out)
    asked = {
        "method": method,
        "model": model,
        "lensing": lensing,
        "ignore_magnification": ignore_magnification,
    }
    options: FitOptions = validate(FitOptions, asked, "options")
    prior = settings.prior.for_model(model)
    catalogue = read_catalogue(source, columns, settings.model)
    lensing = _choose_lensing(catalogue, settings.model, lensing)
    network = None
    if method == "neural":
        network = load_estimator(estimator_path(estimator, "catalogues"), "catalogues", target)
    fitter = PopulationFitter(settings.model, lensing, prior, settings.sampling, network)
    check_fitter(fitter, estimator)

    record = {
        "input": catalogue.origin,
        "columns": dict(columns or {}),
        "options": options.model_dump() | {"lensing": lensing},
        "estimator": str(estimator or "built in") if network else None,
        "device": device,
        **settings.model_dump(mode="json", include={"seed", "model", "prior", "sampling"}),
    }
    idle = [f"prior.{name}" for name in TRENDS] * (model == "base")
    idle += ["model.min_magnification"] * (lensing in ("einstein-radius", "positions-unbounded"))
    unused = name_unused(settings, "fit population", idle)
    names, inputs = dict.fromkeys((*FILES, CHECKS), 1), (source, config, estimator)
    with claim_folder(folder, names, inputs, overwrite) as output:
        # A fit is many short operations: a second thread doubles its CPU time and gains little.
        with torch_threads(workers or 1):
            random = Random(settings.seed, "fit", device=target)
            result = _fitted(folder, catalogue, fitter, record, unused, random)
        with output.publishing(earlier(output)) as staged:
            save_result(result, population_page(result, catalogue.table), staged)
    return result


def _fitted(
    folder: Path,
    catalogue: Catalogue,
    fitter: PopulationFitter,
    record: dict[str, Any],
    unused: list[str],
    random: Random,
) -> PopulationResult:
    given, names = catalogue.columns(random.device), catalogue.names
    if record["options"]["ignore_magnification"]:
        given.pop("radial_mag_ratio", None)
    lenses, lensing, prior = physical(given, fitter.model), fitter.lensing, fitter.prior
    fit = fitter(names, lenses, random)
    checks = predictive_checks(fit.fitted, fitter.model, lensing, prior, fit.posterior, random)
    warnings = cautions(fit, checks, names, prior) + lensing_cautions(lenses, lensing)
    warnings += catalogue.warnings + unused_cells(given, names, lensing) + unused
    summary = header("result") | {
        "parameters": fit.posterior.summary,
        "n_lenses": len(names),
        "n_lenses_fitted": fit.statuses.count(OK),
        "warnings": warnings,
        "converged": fit.posterior.diagnostics["converged"],
        "diagnostics": fit.posterior.diagnostics,
        "checks": {
            name: {
                "observed": check.observed,
                "share_above": check.share_above,
                "passed": check.passed,
            }
            for name, check in checks.items()
        },
        "settings": record,
        "versions": versions(),
    }
    table = pd.DataFrame(
        {"name": names, "status": fit.statuses} | {k: v.numpy() for k, v in fit.lenses.items()}
    )
    return PopulationResult(folder, summary, fit.posterior, table, checks)


def _choose_lensing(catalogue: Catalogue, model: Model, asked: Lensing | None) -> Lensing:
    """Unless asked otherwise, assume no more about the selection than the config states."""
    table = catalogue.table
    lacks_images = table.get("theta_1", np.nan * table["z_lens"]).isna() & ("theta_e" in table)
    if asked is None and lacks_images.all():
        return "einstein-radius"
    if asked is None and lacks_images.any():
        return "half-separation"
    if asked and asked.startswith("positions") and lacks_images.any():
        row = int(lacks_images.argmax())
        raise InputError(
            f"{catalogue.origin}, row {row + 1} ({catalogue.names[row]}), column theta_1: "
            f"--lensing {asked} needs both images of every lens. "
            "Use --lensing half-separation or einstein-radius."
        )
    return lensing_for_images(model, asked)


def lensing_for_images(model: Model, asked: Lensing | None) -> Lensing:
    """Where no lens lacks what is asked for."""
    if asked is None:
        return "half-separation" if model.min_magnification is None else "positions"
    if asked == "positions" and model.min_magnification is None:
        raise InputError(
            "--lensing positions needs the survey's selection. Give a --config that sets "
            "min_magnification under [model], or use --lensing half-separation, which assumes none."
        )
    return asked


def check_fitter(fitter: PopulationFitter, estimator: str | Path | None) -> None:
    """Refuses, before any work, a method that cannot fit this model."""
    if not fitter.prior.free:
        raise InputError("The config fixes every parameter, which leaves nothing to fit.")
    if fitter.estimator:
        from sbi_lens.population.neural import check_estimator

        check_estimator(fitter.estimator, fitter.model, fitter.prior.variables, fitter.lensing)
    elif estimator is not None:
        raise InputError(
            "--estimator is only used with --method neural. Add that, or leave it out."
        )
    elif beyond := beyond_the_grid(fitter.model, fitter.prior.variables):
        raise InputError(
            f"The exact likelihood cannot fit a model with {' and '.join(beyond)}. Use --method "
            "neural, with an estimator trained on this config."
        )
