"""`fit population` with a user's own simulator of one object."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import ks_2samp

from sbi_lens.analyses.custom.config import CustomConfig
from sbi_lens.analyses.custom.population import check_network, fit_objects
from sbi_lens.analyses.estimators import load_estimator, untested
from sbi_lens.errors import InputError, some_of
from sbi_lens.inference.pointwise import pointwise
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.results import OK, ObjectsResult
from sbi_lens.io.objects import column_names, read_objects
from sbi_lens.io.results import FILES, save_result, versions
from sbi_lens.io.tables import TableLike
from sbi_lens.population.prior_limits import prior_limits
from sbi_lens.report.objects_page import objects_page
from sbi_lens.runtime.columns import take, to_device
from sbi_lens.runtime.devices import torch_threads
from sbi_lens.runtime.formats import header
from sbi_lens.runtime.random import Random
from sbi_lens.workflows.outputs import claim_folder, earlier

_FALSE_ALARM = 0.002  # of the comparison with mocks, over all columns


def fit_own_population(
    source: TableLike,
    folder: Path,
    settings: CustomConfig,
    estimator: str | Path | None,
    columns: Mapping[str, str] | None,
    threads: int | None,
    device: torch.device,
    overwrite: bool,
) -> ObjectsResult:
    if not estimator:
        raise InputError("Give the --estimator, from sbi-lens train with this config.")
    network = check_network(load_estimator(estimator, "custom", device), settings)
    objects, prior = read_objects(source, columns, network.shapes), Prior(settings.prior)
    made = np.flatnonzero(~objects.failed)
    given = to_device(take(objects.columns, ~objects.failed), device)
    with claim_folder(folder, dict.fromkeys(FILES, 1), (source, estimator), overwrite) as output:
        with torch_threads(threads or 1):
            fit = fit_objects(network, settings, given, Random(settings.seed, "fit", device=device))
            used = made[fit.novelty <= 1]
            each = pointwise(fit.posterior, prior, fit.likelihood.per_item, used)
        table = pd.DataFrame({"name": objects.names, "status": "left out: this mock failed"})
        table.loc[made, "status"], table.loc[used, "status"] = "outlier: it is unlike the mocks", OK
        table.loc[made, "novelty"] = fit.novelty.numpy()
        values = {
            name: tuple(
                side[k].reshape(len(side[k]), -1)[:, n].cpu().numpy() for side in (given, fit.mocks)
            )
            for k, names in column_names(network.shapes).items()
            for n, name in enumerate(names)
            if k not in network.given
        }
        warnings = _warnings(table, values) + prior_limits(fit.posterior, prior).warnings
        diagnostics = fit.posterior.diagnostics
        warnings += ["The chains did NOT converge."] * (not diagnostics["converged"])
        record = settings.model_dump(mode="json", exclude={"training", "calibration"})
        record |= {"input": objects.origin, "estimator": str(estimator), "device": str(device)}
        summary = header("result") | {
            "analysis": "custom",
            "parameters": fit.posterior.summary,
            "n_lenses": len(table),
            "n_lenses_fitted": len(used),
            "warnings": warnings + untested(estimator) + objects.warnings,
            "converged": diagnostics["converged"],
            "diagnostics": diagnostics,
            "settings": record | {"priors": {k: str(v) for k, v in prior.free.items()}},
            "versions": versions(),
        }
        result = ObjectsResult(folder, summary, fit.posterior, table)
        with output.publishing(earlier(output)) as staged:
            save_result(result, objects_page(result, values), staged, each)  # type: ignore[arg-type]
    return result


def _warnings(table: pd.DataFrame, values: dict) -> list[str]:
    groups = table[table["status"] != OK].groupby("status")["name"]
    found = [
        f"{str(k).capitalize()} ({len(v)} of {len(table)}): {some_of(list(v))}." for k, v in groups
    ]
    limit = _FALSE_ALARM / len(values)
    if unlike := [name for name, both in values.items() if ks_2samp(*both).pvalue < limit]:
        found.append(
            f"The best population's mocks differ from the catalogue in {some_of(unlike)}. The "
            "simulator may not describe it, and its parameters may be biased."
        )
    return found
