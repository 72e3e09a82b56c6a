"""An image catalogue or store to a model, a verdict and a distance for each lens, and H0."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sbi_lens.cosmography.lens_files import LensFiles, summary_of
from sbi_lens.cosmography.result import LensResult
from sbi_lens.engine.blocks import map_blocks
from sbi_lens.engine.files import read_json, write_json
from sbi_lens.engine.locks import exclusive
from sbi_lens.errors import InputError, some_of
from sbi_lens.imaging.fit_settings import Method
from sbi_lens.report.lens_page import lens_page
from sbi_lens.workflows.clusters import ClusterLike, choose_workers
from sbi_lens.workflows.config import ConfigLike, validate
from sbi_lens.workflows.estimators import checksum, estimator_path, load_estimator
from sbi_lens.workflows.image_catalogue import read_image_catalogue
from sbi_lens.workflows.image_config import ImageFitOptions
from sbi_lens.workflows.joint import image_settings, joint_result
from sbi_lens.workflows.lens_job import UNREADABLE, LensJob, fingerprint
from sbi_lens.workflows.results import FILES, check_destination, save_result
from sbi_lens.workflows.tables import TableLike

# Fewer lenses than these are done before a cluster would have started.
_CLUSTER_MOCKS, _CLUSTER_CUTOUTS = 24, 4
_SETTINGS = "settings.json"


def fit_images(
    source: TableLike,
    *,
    out: str | Path,
    config: ConfigLike = None,
    method: Method = "refined",
    omega_m: float | str | None = None,
    true_h0: float | None = None,
    estimator: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    seed: int | None = None,
    workers: int | None = None,
    cluster: ClusterLike = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> LensResult:
    """Fit every lens of a file, a store, or a table, and write the result folder `out`.

    `omega_m` is a number or "free". With `true_h0`, which a store knows, the lenses are scored
    against it. Called again after it was stopped, it fits only the lenses that are missing.
    """
    settings, folder = image_settings(config, seed, omega_m), Path(out)
    pool = choose_workers(workers, cluster, device)
    validate(ImageFitOptions, {"method": method}, "options")
    catalogue = read_image_catalogue(source, columns)
    check_destination(folder, overwrite, source)
    job = LensJob(
        settings,
        method,
        estimator_path(estimator, "images"),
        LensFiles(folder.absolute()),
        pool.device,
    )
    training = load_estimator(job.estimator, "images").provenance
    if not settings.prior.quasar:
        raise InputError(
            "Only lensed quasars can be fitted. Leave quasar = false out of the config."
        )
    record: dict[str, Any] = {
        "method": method,
        "estimator_crc32": checksum(job.estimator),
    }
    record |= settings.model_dump(mode="json", include={"seed", "model", "prior", "sampling"})
    rows = catalogue.rows()
    few = len(rows) < (_CLUSTER_MOCKS if catalogue.store else _CLUSTER_CUTOUTS)
    with exclusive(folder):
        _claim(job.files, record, rows, overwrite)
        receipts = map_blocks(job, rows, job.files.folder, pool.for_job(few), "Fitting lenses")
    if all(receipt["status"].startswith(UNREADABLE) for receipt in receipts):
        causes = [
            f"{catalogue.origin}, row {row} ({receipt['name']}): "
            f"{receipt['status'].partition(': ')[2]}"
            for row, receipt in enumerate(receipts, 1)
        ]
        raise InputError(some_of(causes, 5, "\n"))

    lenses = [summary_of(receipt) for receipt in receipts]
    record |= {
        "input": catalogue.origin,
        "columns": dict(columns or {}),
        "device": str(pool.device),
    }
    record |= {
        "estimator": str(estimator or "built in"),
        "estimator_examples": training["examples_seen"],
    }
    summary = {"analysis": "images", "true_h0": true_h0 or catalogue.true_h0, "settings": record}
    distances = [job.files.distance(row) for row in range(len(rows))]
    result = joint_result(
        folder, lenses, distances, settings, summary | {"warnings": catalogue.warnings}
    )
    save_result(result, lens_page(result))
    return result


def _claim(files: LensFiles, record: dict[str, Any], rows: list[dict], overwrite: bool) -> None:
    """Keeps the lenses of a stopped fit whose settings and inputs are still the same."""
    path = files.folder / _SETTINGS
    if not path.exists() and files.folder.exists() and any(files.folder.iterdir()):
        raise InputError(f"{files.folder} holds files that no fit made. Choose another --out.")
    if files.rows() and not overwrite and read_json(path) != record:
        raise InputError(
            f"{files.result} holds part of a fit with other settings. Choose another --out, or "
            "start again with --overwrite."
        )
    if overwrite:
        for name in FILES:
            (files.result / name).unlink(missing_ok=True)
    for row in files.rows():
        receipt = files.receipt(row)
        changed = row >= len(rows) or receipt["input"] != fingerprint(rows[row])
        if overwrite or changed or receipt["status"].startswith((UNREADABLE, "failed")):
            files.forget(row)
    write_json(path, record)
