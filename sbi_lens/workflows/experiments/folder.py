"""The folder of a run, and the stages that every kind of experiment shares."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sbi_lens.analyses.kinds import analysis_of
from sbi_lens.analyses.loading import AnyConfig
from sbi_lens.errors import InputError
from sbi_lens.inference.results import Reported
from sbi_lens.io.results import versions
from sbi_lens.io.run_layout import CALIBRATION, ESTIMATOR, NETWORKS, RUN_RECORD, TRAINING, names_for
from sbi_lens.io.unlisted import recognise
from sbi_lens.report.calibration_page import findings
from sbi_lens.runtime.cluster_settings import Workers
from sbi_lens.runtime.files import json_text, read_json
from sbi_lens.runtime.formats import check_header, header
from sbi_lens.runtime.locks import exclusive
from sbi_lens.runtime.output import ELSEWHERE, RECORD, REPORT, SUMMARY, Output
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.store import is_group
from sbi_lens.runtime.store_writing import remove_store
from sbi_lens.workflows.outputs import earlier
from sbi_lens.workflows.simulate import simulate


@dataclass(frozen=True, repr=False)
class RunResult(Reported):
    fits: dict[str, Any]  # each fit's result, by the name of its folder
    findings: list[str]

    def __str__(self) -> str:
        return "\n\n".join(
            [*self.findings, f"Open the report of the whole run: {self.path / REPORT}"]
        )


@dataclass(frozen=True)
class RunFolder:
    output: Output
    workers: Workers
    device: str  # of this process

    @property
    def path(self) -> Path:
        return self.output.path

    @property
    def spread(self) -> dict[str, Any]:
        """The options of a stage whose work is spread over workers."""
        workers = self.workers
        return {"workers": workers.count, "cluster": workers.cluster, "device": str(workers.device)}

    @property
    def here(self) -> dict[str, Any]:
        """The options of a stage that runs in this process."""
        threads = None if self.workers.cluster else self.workers.count or None
        return {"workers": threads, "device": self.device}

    def begin(self, settings: dict[str, Any], overwrite: bool) -> None:
        """Makes sure that all this run will find in the folder is its own."""
        output, names = self.output, names_for(settings)
        for name in (name for name in names if name.endswith("/") and name not in output.names):
            inner = self.path / name
            if inner.is_file() or is_group(inner) or (inner / RECORD).exists() or recognise(inner):
                raise InputError(f"{inner} exists, and no run made it. Choose another --out.")
        if overwrite:
            output.remove([SUMMARY, REPORT])
            for name in (name for name in output.names if name.endswith("/")):
                _clear(self.path / name)
            output.remove(earlier(output, [RUN_RECORD]))
        elif output.holds(RUN_RECORD):
            record = read_json(self.path / RUN_RECORD)
            check_header(record, "run", self.path)
            if record.get("settings") != settings:
                raise InputError(f"{self.path} holds a run with other settings. {ELSEWHERE}")
        output.write(RUN_RECORD, json_text(header("run") | {"settings": settings}))

    def place(self, name: str) -> Path:
        """For a stage that is about to write there."""
        self.output.reserve({name: 1})
        return self.path / name

    def has_result(self, name: str) -> bool:
        with Output.claim(self.place(name), recognise) as inner:
            return inner.finished(SUMMARY)

    def trained(self, settings: AnyConfig) -> Path | None:
        """The run's own estimator, if its config asks for one."""
        path = self.path / ESTIMATOR
        if settings.training and not path.exists():
            from sbi_lens.workflows.train import train

            log(f"Simulating {settings.training.n_lenses:,} lenses to train on")
            store = simulate(settings, out=self.place(TRAINING), purpose="training", **self.spread)
            self.output.reserve(dict.fromkeys(NETWORKS, 1))
            log(str(train(settings, store.path, out=path, **self.here)))
        if settings.training:
            with exclusive(self.path, ESTIMATOR):  # which clears what a kill has left of it
                self.output.remove(name for name in NETWORKS if name != ESTIMATOR)
        return path if settings.training else None

    def calibrated(self, settings: AnyConfig, estimator: Path | None) -> list[str]:
        """The findings of a calibration of the first fit, if the config asks for one."""
        if not settings.calibration:
            return []
        from sbi_lens.workflows.calibrate import calibrate

        log(f"Calibrating on {settings.calibration.surveys:,} surveys")
        own = estimator if analysis_of(settings).first_fit_has_network else None
        result = calibrate(settings, out=self.place(CALIBRATION), estimator=own, **self.spread)
        return [
            *findings(result.summary),
            *result.summary["warnings"],
            f"Its report is {CALIBRATION}{REPORT}.",
        ]

    def finish(self, report: str, summary: dict[str, Any]) -> None:
        summary = header("run") | summary | {"versions": versions()}
        with self.output.publishing([SUMMARY]) as staged:
            staged(REPORT).write_text(report, encoding="utf-8")
            staged(SUMMARY).write_text(json_text(summary), encoding="utf-8")


def _clear(inner: Path) -> None:
    """A stage's own files."""
    if inner.suffix == ".zarr":
        remove_store(inner)
    elif inner.is_dir():
        with Output.claim(inner, recognise) as output:
            output.remove(earlier(output))
