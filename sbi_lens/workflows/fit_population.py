"""A catalogue, a store or fitted images to the posterior of its population and of each lens."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from sbi_lens.analyses.catalogues.config import Config, FitOptions
from sbi_lens.analyses.catalogues.fitter import choose_lensing, population_fitter
from sbi_lens.analyses.custom.config import CustomConfig
from sbi_lens.analyses.estimators import untested
from sbi_lens.analyses.loading import ConfigLike, is_custom, load_as, validate
from sbi_lens.analyses.unused import name_unused
from sbi_lens.errors import InputError
from sbi_lens.inference.pointwise import pointwise
from sbi_lens.inference.posterior import Pointwise
from sbi_lens.inference.results import OK
from sbi_lens.io.catalogue import Catalogue, read_catalogue
from sbi_lens.io.results import CHECKS, FILES, save_result, versions
from sbi_lens.io.tables import TableLike
from sbi_lens.population.cautions import cautions, lensing_cautions, unused_cells
from sbi_lens.population.fitter import UNMEASURED, PopulationFitter
from sbi_lens.population.measurements import measurements, what_lenses_have
from sbi_lens.population.model import Lensing, Method, ModelName
from sbi_lens.population.priors import CataloguePrior
from sbi_lens.population.result import PARENT, PopulationResult
from sbi_lens.report.population_page import population_page
from sbi_lens.runtime.columns import Columns, take
from sbi_lens.runtime.devices import resolve_device, torch_threads
from sbi_lens.runtime.formats import header
from sbi_lens.runtime.output import SUMMARY
from sbi_lens.runtime.random import Random
from sbi_lens.workflows.outputs import claim_folder, earlier

_RECORDED = {"seed", "model", "prior", "parent", "selection", "sampling"}


def fit_population(
    source: TableLike,
    *,
    out: str | Path,
    config: ConfigLike = None,
    method: Method = "exact",
    model: ModelName = "extended",
    lensing: Lensing | None = None,
    ignore_magnification: bool = False,
    ignore_selection: bool = False,
    estimator: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    seed: int | None = None,
    workers: int | None = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> Any:
    """Fit a file, a store, a table or the folder of `fit_images`, and write the folder `out`.

    `columns` maps our column names to the table's, and `workers` is the number of threads.
    """
    target, folder = resolve_device(device), Path(out)
    asked = {
        "method": method,
        "model": model,
        "lensing": lensing,
        "ignore_magnification": ignore_magnification,
        "ignore_selection": ignore_selection,
    }
    options: FitOptions = validate(FitOptions, asked, "options")
    if is_custom(config):
        from sbi_lens.workflows.fit_objects import fit_own_population

        if options not in (FitOptions(), FitOptions(method="neural")):
            raise InputError("With your own simulator, a fit has no options for lenses.")
        own = load_as(CustomConfig, config, seed)
        return fit_own_population(
            source, folder, own, estimator, columns, workers, target, overwrite
        )
    settings = load_as(Config, config, seed)
    if isinstance(source, str | Path) and (Path(source) / SUMMARY).is_file():
        from sbi_lens.io.image_fits import read_image_fit

        catalogue = read_image_fit(Path(source), columns, settings.model)
    else:
        catalogue = read_catalogue(source, columns, settings.model)
    given, lensing = catalogue.columns(target), _lensing(catalogue, settings, options)
    if ignore_magnification:
        given = {k: v for k, v in given.items() if k not in ("radial_mag_ratio", "gamma")}
    usable = torch.ones(len(catalogue.table), dtype=torch.bool, device=target)
    usable[list(catalogue.left_out)] = False
    have = what_lenses_have(measurements(take(given, usable), settings.model, lensing))
    fitter = population_fitter(settings, options, lensing, have, estimator, target)

    record = {
        "input": catalogue.origin,
        "columns": dict(columns or {}),
        "options": options.model_dump() | {"lensing": lensing},
        "estimator": str(estimator or "built in") if fitter.estimator else None,
        "device": device,
        **settings.model_dump(mode="json", include=_RECORDED),
    }
    unused = name_unused(settings, "fit population", _idle_keys(fitter, options, have))
    unused += untested(estimator)
    names, inputs = dict.fromkeys((*FILES, CHECKS), 1), (source, config, estimator)
    with claim_folder(folder, names, inputs, overwrite) as output:
        # A fit is many short operations: a second thread doubles its CPU time and gains little.
        with torch_threads(workers or 1):
            random = Random(settings.seed, "fit", device=target)
            result, each = _fitted(folder, catalogue, given, fitter, record, unused, random)
        with output.publishing(earlier(output)) as staged:
            save_result(result, population_page(result, catalogue.table), staged, each)
    return result


def _fitted(
    folder: Path,
    catalogue: Catalogue,
    given: Columns,
    fitter: PopulationFitter,
    record: dict[str, Any],
    unused: list[str],
    random: Random,
) -> tuple[PopulationResult, Pointwise]:
    names, prior = catalogue.names, fitter.prior
    fit = fitter(names, fitter.lenses(given), random, catalogue.left_out)
    checks, used = fitter.checks(fit, random), np.flatnonzero(np.array(fit.statuses) == OK)
    each = pointwise(fit.posterior, prior, fit.log_likelihoods, used)
    fit = replace(
        fit,
        statuses=[
            f"{UNMEASURED}: its image fit is {catalogue.failed[row].partition(':')[0]!r}"
            if status == OK and row in catalogue.failed
            else status
            for row, status in enumerate(fit.statuses)
        ],
    )
    warnings = cautions(fit, checks, names, prior) + lensing_cautions(given, fitter)
    warnings += catalogue.warnings + unused_cells(given, names, fitter) + unused
    summary = header("result") | {
        "describes": PARENT if fitter.population.selection else "lenses",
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
        **({"parent_and_lenses": both} if (both := fitter.comparison(fit, random)) else {}),
        "fixed": {name: value for name, value in prior.variables.items() if name not in prior.free},
        "settings": record,
        "versions": versions(),
    }
    table = pd.DataFrame(
        {"name": names, "status": fit.statuses} | {k: v.numpy() for k, v in fit.lenses.items()}
    )
    return PopulationResult(folder, summary, fit.posterior, table, checks), each


def _lensing(catalogue: Catalogue, settings: Config, options: FitOptions) -> Lensing:
    table, asked = catalogue.table, options.lensing
    lacks_images = table.get("theta_1", np.nan * table["z_lens"]).isna() & ("theta_e" in table)
    if asked and asked.startswith("positions") and lacks_images.any():
        row = int(lacks_images.argmax())
        raise InputError(
            f"{catalogue.origin}, row {row + 1} ({catalogue.names[row]}), column theta_1: "
            f"--lensing {asked} needs both images of every lens. "
            "Use --lensing half-separation or einstein-radius."
        )
    return choose_lensing(settings, options, set(~lacks_images))


def _idle_keys(fitter: PopulationFitter, options: FitOptions, have: set[str]) -> list[str]:
    """Those of a config that this model, these lenses and these options have no use for."""
    population, model, variables = fitter.population, fitter.model, fitter.prior.variables
    ends = population.mass.relations.values() if options.model == "base" else ()
    idle = [f"prior.{name}" for name in CataloguePrior.model_fields if name not in variables]
    idle += [f"prior.{term}_{end}" for term in ("beta", "xi") for end in ends]
    sought = population.selection or fitter.lensing not in (
        "einstein-radius",
        "positions-unbounded",
    )
    uses = {
        "min_magnification": sought,
        "beta_ani": "sigma_v" in have and model.dispersions == "jeans",
        "halo_follows": population.mass.has_stars,
        **dict.fromkeys(("scale_radius", "slope_range"), model.mass == "gnfw"),
        **dict.fromkeys(("contraction", "concentration"), model.mass == "contracted"),
    }
    return idle + [f"model.{key}" for key, used in uses.items() if not used]
