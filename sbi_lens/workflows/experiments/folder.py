"""The folder of a run, and the stages that every kind of experiment shares."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sbi_lens.analyses.catalogues.config import Config
from sbi_lens.analyses.loading import AnyConfig
from sbi_lens.errors import InputError
from sbi_lens.inference.results import REPORT, SUMMARY, Reported
from sbi_lens.io.results import RUN_RECORD, versions
from sbi_lens.report.calibration_page import findings
from sbi_lens.runtime.cluster_settings import Workers
from sbi_lens.runtime.files import read_json, remove, write_json, write_text
from sbi_lens.runtime.formats import check_header, header
from sbi_lens.runtime.progress import log
from sbi_lens.workflows.simulate import simulate

SURVEY, CATALOGUE, FITS, DEPTHS = "survey.zarr", "catalogue.csv", "fits", "depths"
_CALIBRATION = "calibration"
_TRAINING, _ESTIMATOR = "training.zarr", "estimator.safetensors"
_OWN = (
    SURVEY,
    CATALOGUE,
    DEPTHS,
    _TRAINING,
    _ESTIMATOR,
    f"{_ESTIMATOR}.checkpoint",
    FITS,
    _CALIBRATION,
    REPORT,
    SUMMARY,
)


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
    path: Path
    workers: Workers
    device: str  # of this process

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

    def claim(self, settings: AnyConfig, overwrite: bool) -> None:
        """Makes sure that all this run will find in the folder is its own."""
        folder = self.path
        if (folder / RUN_RECORD).exists():
            record = read_json(folder / RUN_RECORD)
            check_header(record, "run", folder)
            if overwrite:
                for path in (folder / name for name in _OWN):
                    remove(path)
            elif record["settings"] != settings.model_dump(mode="json"):
                raise InputError(
                    f"{folder} holds a run with other settings. Choose another --out, or replace "
                    "it with --overwrite."
                )
        elif found := [name for name in _OWN if (folder / name).exists()]:
            raise InputError(f"{folder} holds {found[0]}, which no run made. Choose another --out.")
        write_json(
            folder / RUN_RECORD, header("run") | {"settings": settings.model_dump(mode="json")}
        )

    def trained(self, settings: AnyConfig) -> Path | None:
        """The run's own estimator, if its config asks for one."""
        path = self.path / _ESTIMATOR
        if settings.training and not path.exists():
            from sbi_lens.workflows.train import train

            log(f"Simulating {settings.training.n_lenses:,} lenses to train on")
            store = simulate(settings, out=self.path / _TRAINING, purpose="training", **self.spread)
            log(str(train(settings, store.path, out=path, **self.here)))
        return path if settings.training else None

    def calibrated(self, settings: AnyConfig, estimator: Path | None) -> list[str]:
        """The findings of a calibration of the first fit, if the config asks for one."""
        if not settings.calibration:
            return []
        from sbi_lens.workflows.calibrate import calibrate

        log(f"Calibrating on {settings.calibration.surveys:,} surveys")
        exact = isinstance(settings, Config) and settings.fits[0].method == "exact"
        out = self.path / _CALIBRATION
        result = calibrate(settings, out=out, estimator=None if exact else estimator, **self.spread)
        return [
            *findings(result.summary),
            *result.summary["warnings"],
            f"Its report is {_CALIBRATION}/{REPORT}.",
        ]

    def finish(self, report: str, summary: dict[str, Any]) -> None:
        write_text(self.path / REPORT, report)
        write_json(self.path / SUMMARY, header("run") | summary | {"versions": versions()})
