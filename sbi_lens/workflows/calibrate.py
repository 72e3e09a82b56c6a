"""Fits many mock surveys, and tests whether the posteriors are as right as they claim."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sbi_lens.analyses.analysis import TrialOptions
from sbi_lens.analyses.calibration_settings import Calibration
from sbi_lens.analyses.estimators import checksum, note_calibration
from sbi_lens.analyses.kinds import analysis_of
from sbi_lens.analyses.loading import (
    ConfigLike,
    load_as,
    load_config,
    validate,
)
from sbi_lens.analyses.unused import given_keys, name_unused
from sbi_lens.errors import InputError, some_of
from sbi_lens.inference.calibration import Trials
from sbi_lens.inference.results import Reported
from sbi_lens.inference.sbi_checks import FEWEST_SURVEYS, sbi_checks
from sbi_lens.io.results import versions
from sbi_lens.io.run_layout import SURVEY_SETTINGS, SURVEYS
from sbi_lens.report.calibration_page import calibration_page, findings
from sbi_lens.runtime.blocks import Receipt, map_blocks
from sbi_lens.runtime.files import json_or_empty, json_text
from sbi_lens.runtime.formats import header
from sbi_lens.runtime.output import ELSEWHERE, REPORT, SUMMARY
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.random import Random
from sbi_lens.workflows.clusters import ClusterLike, choose_workers
from sbi_lens.workflows.outputs import claim_folder, earlier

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
    other = None if mocks is None else load_as(type(settings), mocks)  # type: ignore[type-var]
    asked = TrialOptions(other, size.n_lenses, estimator, pool.device, _given(**fit))
    job = analysis_of(settings).trial(asked)
    # Unless they are another config's, the mocks' truth is drawn from the prior.
    drawn = ("survey.truth", "survey.halo", "survey.contraction", "survey.h0", "survey.omega_m")
    others = (key for key in given_keys(settings) if key.startswith(("survey.", "instrument.")))
    idle = set(drawn if mocks is None else others) - {"survey.n_lenses"}
    for line in name_unused(settings, "calibrate", idle):
        log(line)
    options = job.fit_options
    record = {
        "n_lenses": job.n_lenses,
        "options": options,
        "config": settings.model_dump(mode="json", exclude={"calibration", "fits", "training"}),
        "mocks": other
        and other.model_dump(mode="json", exclude={"calibration", "fits", "training"}),
        "estimator_crc32": None if options["method"] == "exact" else checksum(job.estimator_file),
    }
    names = {SUMMARY: 1, REPORT: 1, SURVEY_SETTINGS: 1, SURVEYS: size.surveys}
    inputs = config, mocks, estimator
    with claim_folder(folder, names, inputs, overwrite, SURVEY_SETTINGS) as output:
        if overwrite:
            output.remove(earlier(output))
        elif output.holds(SURVEYS) and json_or_empty(folder / SURVEY_SETTINGS) != record:
            raise InputError(f"{folder} holds a calibration with other settings. {ELSEWHERE}")
        output.write(SURVEY_SETTINGS, json_text(record))
        output.reserve({SURVEYS: size.surveys})
        receipts = map_blocks(
            job, range(size.surveys), (folder / SURVEYS).parent, pool.for_job(), "Fitting surveys"
        )
        summary, trials = _judged(receipts, record, settings.seed)
        with output.publishing([SUMMARY]) as staged:
            staged(REPORT).write_text(calibration_page(summary, trials), encoding="utf-8")
            staged(SUMMARY).write_text(json_text(summary), encoding="utf-8")
    if estimator and mocks is None and options["method"] == "neural":
        try:
            note_calibration(Path(estimator), summary)
        except OSError as error:
            log(f"The verdict could not be stored in {estimator}: {error}")
    return CalibrationResult(folder, summary)


def _judged(
    receipts: list[Receipt], record: dict[str, Any], seed: int
) -> tuple[dict[str, Any], dict[str, Trials]]:
    fitted = [receipt for receipt in receipts if "refused" not in receipt]
    refusals = [f"survey {i}: {r['refused']}" for i, r in enumerate(receipts) if "refused" in r]
    if len(fitted) < _LEAST_FITTED:
        raise InputError(
            f"Only {len(fitted)} surveys could be fitted.\n{some_of(refusals, 3, chr(10))}"
        )
    trials = {
        "survey": Trials.from_draws(*_survey_values(fitted), Random(seed, "ranks")),
        "lenses": _lens_trials(fitted),
    }
    trials = {name: group for name, group in trials.items() if group.ranks}
    found = {name: group.summary() for name, group in trials.items()}
    summary = header("calibration") | {
        "passed": not any(group["faults"] for group in found.values()),
        "n_surveys": len(receipts),
        "n_surveys_fitted": len(fitted),
        "n_lenses": record["n_lenses"],
        **found,
        **(
            {"sbi": sbi_checks(*_survey_values(fitted), seed)}
            if len(fitted) >= FEWEST_SURVEYS
            else {}
        ),
        "warnings": _warnings(fitted, refusals, record["n_lenses"]),
        "settings": record,
        "versions": versions(),
    }
    return summary, trials


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _survey_values(fitted: list[Receipt]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    truths, draws = (
        {name: np.array([receipt[part][name] for receipt in fitted]) for name in fitted[0]["draws"]}
        for part in ("truth", "draws")
    )
    return truths, draws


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
