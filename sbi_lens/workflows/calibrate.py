"""Fits many mock surveys, and tests whether the posteriors are as right as they claim."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sbi_lens.analyses.calibration_settings import Calibration
from sbi_lens.analyses.catalogues.config import Config, FitOptions
from sbi_lens.analyses.catalogues.trial import PopulationTrial
from sbi_lens.analyses.custom.config import CustomConfig
from sbi_lens.analyses.custom.trial import CustomTrial
from sbi_lens.analyses.estimators import checksum, estimator_path, load_estimator
from sbi_lens.analyses.images.config import ImageConfig, ImageFitOptions
from sbi_lens.analyses.images.trial import ImageTrial
from sbi_lens.analyses.loading import (
    AnyConfig,
    ConfigLike,
    load_as,
    load_config,
    validate,
)
from sbi_lens.errors import InputError, some_of
from sbi_lens.inference.calibration import Trials
from sbi_lens.inference.results import REPORT, SUMMARY, Reported
from sbi_lens.io.results import versions
from sbi_lens.report.calibration_page import calibration_page, findings
from sbi_lens.runtime.blocks import Receipt, finished_blocks, map_blocks, receipt_path
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.files import check_writable, read_json, write_json, write_text
from sbi_lens.runtime.formats import header
from sbi_lens.runtime.locks import exclusive
from sbi_lens.runtime.random import Random
from sbi_lens.workflows.clusters import ClusterLike, choose_workers
from sbi_lens.workflows.fit_population import check_fitter, lensing_for_images

_SURVEYS, _SETTINGS = "surveys", "settings.json"
_LEAST_FITTED = 3


@dataclass(frozen=True, repr=False)
class CalibrationResult(Reported):
    summary: dict[str, Any]  # the content of summary.json

    @property
    def passed(self) -> bool:
        return self.summary["passed"]

    def __str__(self) -> str:
        lines = [
            *findings(self.summary),
            f"  {'parameter':<15}{'68%':>6}{'95%':>6}{'pull':>7}{'rank p':>8}",
        ]
        for group in (group for group in ("survey", "lenses") if group in self.summary):
            for name, found in self.summary[group]["parameters"].items():
                shares = "".join(f"{level['share']:6.0%}" for level in found["coverage"].values())
                lines.append(
                    f"  {name:<15}{shares}{found['mean_pull']:+7.2f}{found['rank_p']:8.3f}"
                )
        lines += [f"Warning: {warning}" for warning in self.summary["warnings"]]
        return "\n".join([*lines, f"Report: {self.path / REPORT}"])


def calibrate(
    config: ConfigLike,
    *,
    out: str | Path,
    surveys: int | None = None,
    n_lenses: int | None = None,
    mocks: ConfigLike = None,
    estimator: str | Path | None = None,
    seed: int | None = None,
    workers: int | None = None,
    cluster: ClusterLike = None,
    device: str = "cpu",
    overwrite: bool = False,
    **fit: Any,
) -> CalibrationResult:
    """Each survey's truth is drawn from the config's prior, or is the [survey] of `mocks`.

    The config's first fit is used, with any of its options replaced by those in `fit`, such as
    `method`. Called again, it resumes, or adds surveys.
    """
    settings, folder = load_config(config, seed), Path(out)
    sizes = dict(settings.calibration or {}) | _given(surveys=surveys, n_lenses=n_lenses)
    size: Calibration = validate(Calibration, sizes, "options")
    pool = choose_workers(workers, cluster, device)
    job = _job(settings, mocks, size.n_lenses, estimator, pool.device, _given(**fit))
    options = {"method": "neural"} if isinstance(job, CustomTrial) else job.options.model_dump()
    record = {
        "n_lenses": job.n_lenses,
        "options": options,
        "config": settings.model_dump(mode="json", exclude={"calibration", "fits", "training"}),
        "mocks": job.mocks
        and job.mocks.model_dump(mode="json", exclude={"calibration", "fits", "training"}),
        "estimator_crc32": None if options["method"] == "exact" else checksum(job.estimator),
    }
    with exclusive(folder):
        _claim(folder, record, overwrite)
        receipts = map_blocks(
            job, range(size.surveys), folder / _SURVEYS, pool.for_job(), "Fitting surveys"
        )

    fitted = [receipt for receipt in receipts if "refused" not in receipt]
    refusals = [f"survey {i}: {r['refused']}" for i, r in enumerate(receipts) if "refused" in r]
    if len(fitted) < _LEAST_FITTED:
        raise InputError(
            f"Only {len(fitted)} surveys could be fitted.\n{some_of(refusals, 3, chr(10))}"
        )
    trials = {
        "survey": _survey_trials(fitted, Random(settings.seed, "ranks")),
        "lenses": _lens_trials(fitted),
    }
    trials = {name: group for name, group in trials.items() if group.ranks}
    found = {name: group.summary() for name, group in trials.items()}
    summary = header("calibration") | {
        "passed": not any(group["faults"] for group in found.values()),
        "n_surveys": len(receipts),
        "n_surveys_fitted": len(fitted),
        "n_lenses": job.n_lenses,
        **found,
        "warnings": _warnings(fitted, refusals, job.n_lenses),
        "settings": record,
        "versions": versions(),
    }
    write_text(folder / REPORT, calibration_page(summary, trials))
    write_json(folder / SUMMARY, summary)
    return CalibrationResult(folder, summary)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _job(
    settings: AnyConfig,
    mocks: ConfigLike,
    n_lenses: int | None,
    estimator: str | Path | None,
    target: torch.device,
    fit: dict[str, Any],
) -> PopulationTrial | ImageTrial | CustomTrial:
    """With all that could be refused checked before any work."""
    if isinstance(settings, CustomConfig):
        return _custom_job(settings, mocks, n_lenses, estimator, target, fit)
    n_lenses, asked = n_lenses or settings.survey.n_lenses, dict(settings.fits[0]) | fit
    if isinstance(settings, ImageConfig):
        images = None if mocks is None else load_as(ImageConfig, mocks)
        (images or settings).simulator("survey")
        path = estimator_path(estimator, "images" if settings.prior.quasar else "galaxies")
        load_estimator(path, "images")
        options = validate(ImageFitOptions, asked, "options")
        return ImageTrial(n_lenses, path, target, settings, images, options)
    options = validate(FitOptions, asked, "options")
    lensing = lensing_for_images(settings.model, options.lensing)
    other = None if mocks is None else load_as(Config, mocks)
    job = PopulationTrial(
        n_lenses, estimator_path(estimator, "catalogues"), target, settings, other, options, lensing
    )
    check_fitter(replace(job, device=CPU).fitter(), estimator)
    return job


def _custom_job(
    settings: CustomConfig,
    mocks: ConfigLike,
    n_lenses: int | None,
    estimator: str | Path | None,
    target: torch.device,
    fit: dict[str, Any],
) -> CustomTrial:
    if not estimator:
        raise InputError("Give the --estimator to test, from sbi-lens train with this config.")
    if (n_lenses or 1) > 1 or fit not in ({}, {"method": "neural"}):
        raise InputError("With your own simulator a survey is one mock, and a fit has no options.")
    other = None if mocks is None else load_as(CustomConfig, mocks)
    path = Path(estimator).absolute()
    free = load_estimator(path, "custom").prior.free
    if missing := [name for name in free if name not in (other or settings).prior]:
        raise InputError(f"The estimator infers {missing[0]}, which the mocks' [prior] lacks.")
    return CustomTrial(1, path, target, settings, other)


def _claim(folder: Path, record: dict[str, Any], overwrite: bool) -> None:
    path = folder / _SURVEYS / _SETTINGS
    if path.exists() and read_json(path) != record and not overwrite:
        raise InputError(
            f"{folder} holds a calibration with other settings. Choose another --out, or replace "
            "it with --overwrite."
        )
    for name in (SUMMARY, REPORT):
        check_writable(folder / name, overwrite or path.exists())
    done = finished_blocks(path.parent)
    if done and not path.exists():
        raise InputError(
            f"{path.parent} holds files that no calibration made. Choose another --out."
        )
    for index in done * overwrite:
        receipt_path(path.parent, index).unlink()
    (folder / SUMMARY).unlink(missing_ok=True)
    write_json(path, record)


def _survey_trials(fitted: list[Receipt], random: Random) -> Trials:
    truths, draws = (
        {name: np.array([receipt[part][name] for receipt in fitted]) for name in fitted[0]["draws"]}
        for part in ("truth", "draws")
    )
    return Trials.from_draws(truths, draws, random)


def _lens_trials(fitted: list[Receipt]) -> Trials:
    found = {
        name: np.array([r["lenses"][name] for r in fitted], float) for name in fitted[0]["lenses"]
    }
    ranks, errors, sigmas = (
        {name: values[:, i] for name, values in found.items()} for i in range(3)
    )
    return Trials(ranks, errors, sigmas)


def _warnings(fitted: list[Receipt], refusals: list[str], n_lenses: int) -> list[str]:
    stuck = sum(not r["converged"] for r in fitted)
    flagged = sum(r["lenses_not_ok"] for r in fitted)
    causes = some_of(refusals, 2, " ")
    counts = {
        f"surveys were refused by the fit, and are left out: {causes}": len(refusals),
        "fits did not converge, and are kept in.": stuck,
        f"of {n_lenses * len(fitted):,} lenses were not ok.": flagged,
    }
    return [f"{count:,} {text}" for text, count in counts.items() if count]
