"""An image catalogue or store to a model, a verdict and a distance for each lens, and H0."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

from sbi_lens.analyses.estimators import ImageNetworks, untested
from sbi_lens.analyses.images.config import ImageFitOptions
from sbi_lens.analyses.images.joint import check_sheet, joint_result
from sbi_lens.analyses.images.lens_job import UNREADABLE, LensJob
from sbi_lens.analyses.images.network_job import CUTOUTS_IN_A_BLOCK, NetworkJob
from sbi_lens.analyses.loading import ConfigLike, load_image_config, validate
from sbi_lens.cosmography.blinding import MARK, NOTICE, is_blinded
from sbi_lens.cosmography.joint_fit import TooFewDraws
from sbi_lens.cosmography.lens_files import ARRAYS, RECEIPTS, SETTINGS, LensFiles
from sbi_lens.cosmography.network_files import BLOCK_ARRAYS, BLOCKS, constraints_in
from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import InputError, some_of
from sbi_lens.imaging.fit.settings import MORE_DRAWS, Method, Tolerances
from sbi_lens.inference.results import OK
from sbi_lens.io.image_catalogue import ImageCatalogue, read_image_catalogue
from sbi_lens.io.tables import TableLike
from sbi_lens.runtime.blocks import Receipt, map_blocks
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.tensor_files import read_tensors
from sbi_lens.workflows.clusters import ClusterLike, choose_workers
from sbi_lens.workflows.outputs import claim_folder
from sbi_lens.workflows.resume_lenses import check_same_fit, resume
from sbi_lens.workflows.unblind import RESULT, publish, reseal, withdraw

# Fewer lenses than these are done before a cluster would have started.
_CLUSTER_MOCKS, _CLUSTER_CUTOUTS = 24, 4
_NETWORK_MOCKS, _NETWORK_CUTOUTS = 10_000, 1500
_FLAGGED = "flagged"


def fit_images(
    source: TableLike,
    *,
    out: str | Path,
    config: ConfigLike = None,
    method: Method = "refined",
    refine: str | Sequence[str] = (),
    omega_m: float | str | None = None,
    true_h0: float | None = None,
    estimator: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    blind: bool = False,
    seed: int | None = None,
    workers: int | None = None,
    cluster: ClusterLike = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> LensResult:
    """Fit every lens of a file, a store, or a table, and write the result folder `out`.

    `omega_m` is a number or "free". With `true_h0`, which a store knows, the lenses are scored
    against it. With `blind`, H0 and distances stay hidden until `unblind`. Called again, it fits
    only the lenses that are missing or have changed. After the method "neural", it fits the pixels
    of the lenses that `refine` names, where "flagged" stands for all that are not ok.
    """
    settings, folder = load_image_config(config, seed, omega_m), Path(out)
    pool = choose_workers(workers, cluster, device)
    validate(ImageFitOptions, {"method": method}, "options")
    catalogue = read_image_catalogue(source, columns)
    networks = ImageNetworks.with_own(estimator, pool.device)
    plain = catalogue.store and not catalogue.realistic
    flexible = not (plain or estimator or settings.prior.asks_for_sersic)
    job = LensJob(settings, networks, LensFiles(folder.absolute()), pool.device, flexible)
    record: dict[str, Any] = {"method": method, "estimator_crc32": networks.checksum}
    record |= settings.model_dump(mode="json", include={"seed", "model", "prior", "sampling"})
    # What only the joint fit uses may change, and the lenses still stand.
    lens_record = record | {"model": {key: record["model"][key] for key in Tolerances.model_fields}}
    used = Path(estimator or (networks.quasars if settings.prior.quasar else networks.galaxies))
    record |= {
        "input": catalogue.origin,
        "light": "flexible" if flexible and method != "neural" else "sersic",
        "columns": dict(columns or {}),
        "device": str(pool.device),
        "estimator": str(estimator or "built in"),
        "estimator_examples": read_tensors(used, "estimator")[0]["provenance"]["examples_seen"],
    }
    summary: dict[str, Any] = {
        "analysis": "images",
        "true_h0": true_h0 or catalogue.true_h0,
        "settings": record,
    }
    rows, cells = catalogue.lenses(), catalogue.table.notna().any()
    chosen = _chosen([refine] if isinstance(refine, str) else refine, method, rows)
    size = catalogue.block_rows or CUTOUTS_IN_A_BLOCK
    blocks = list(enumerate(batched(rows, size))) if method == "neural" else []
    quick = NetworkJob(job, len(rows))
    if (blocks or not flexible) and any(
        band["perturbers"] for lens in rows for band in lens["bands"]
    ):
        raise InputError(
            "Perturbers need flexible light. Use the default method, with no estimator of your "
            "own and no prior on Sersic light; or remove column perturber_table."
        )
    timed = catalogue.store or cells.filter(regex="^dt_").any()
    check_sheet(
        settings.model, any(lens["apertures"] or lens["sigma_v"] > 0 for lens in rows), bool(timed)
    )
    # A store's PSF is exact, and its lenses must fit to the noise. A network judges no pixel.
    idle = ["model.psf_error", "model.max_chi2"] * bool(plain or (blocks and not refine))

    doubts = untested(estimator) if method == "neural" else []

    def fitted(job: LensJob, wanted: list[int]) -> LensResult:
        missing = sum(not job.files.has(row) for row in wanted)
        few = missing < (_CLUSTER_MOCKS if plain else _CLUSTER_CUTOUTS)
        own, receipts = {row: rows[row] for row in wanted}, []
        if own:
            receipts = map_blocks(job, own, job.files.folder, pool.for_job(few), "Fitting lenses")
        constraints = constraints_in(folder, len(rows), settings.prior)
        _check_readable([lens.values for lens in constraints], catalogue)
        unused = _unused_bands(receipts) + _one_band(rows) * bool(blocks)
        record = summary | {"warnings": catalogue.warnings + unused + doubts}
        return joint_result(folder, constraints, settings, record, catalogue.carried, idle)

    names = RESULT | {SETTINGS: 1, RECEIPTS: len(rows), ARRAYS: len(rows)}
    names |= dict.fromkeys((BLOCKS, BLOCK_ARRAYS), len(blocks))
    with claim_folder(folder, names, (source, config, estimator), overwrite, SETTINGS) as output:
        if not overwrite:
            # A release may bring other built-in networks. Its lenses are then fitted again.
            stated = {k: v for k, v in lens_record.items() if estimator or k != "estimator_crc32"}
            check_same_fit(output, stated, record["model"])
        resume(output, quick, rows, blocks, lens_record, source, overwrite)
        if blind and not is_blinded(folder):
            withdraw(output)
            output.write(MARK, NOTICE)
        if is_blinded(folder):
            reseal(output)
        wanted = list(range(len(rows)))
        if blocks:
            few = len(rows) < (_NETWORK_MOCKS if catalogue.store else _NETWORK_CUTOUTS)
            receipts = map_blocks(quick, blocks, quick.files.folder, pool.for_job(few), "Network")
            statuses = [status for receipt in receipts for status in receipt["statuses"]]
            wanted = [row for row, status in enumerate(statuses) if chosen(row, status)]
        for factor in MORE_DRAWS:
            try:
                return publish(fitted(job, wanted), output)
            except TooFewDraws as error:
                log(f"Drawing {factor} times as many for {len(error.lenses):,} lenses, to reweight")
                withdraw(output)
                for row in error.lenses:
                    job.files.forget(row)
                wanted = sorted({*wanted, *error.lenses})
            sampling = settings.sampling.times(factor)
            job = replace(job, settings=settings.model_copy(update={"sampling": sampling}))
        return publish(fitted(job, wanted), output)


def _chosen(refine: Sequence[str], method: Method, rows: list[dict]) -> Callable[[int, str], bool]:
    """Whether a lens is to be refined, by its row and the network's status."""
    if refine and method != "neural":
        raise InputError("--refine follows --method neural. The default method fits every lens.")
    names, known = {name.casefold() for name in refine}, [x["name"].casefold() for x in rows]
    if absent := sorted(names - {_FLAGGED, *known}):
        raise InputError(f"--refine: there is no lens {absent[0]!r}. Give a name, or {_FLAGGED}.")
    return lambda row, status: known[row] in names or (_FLAGGED in names and status != OK)


def _one_band(rows: list[dict]) -> list[str]:
    several = [lens["name"] for lens in rows if len(lens["bands"]) > 1]
    return [f"The network saw only the sharpest band of {some_of(several)}."] * bool(several)


def _check_readable(receipts: list[Receipt], catalogue: ImageCatalogue) -> None:
    if all(receipt["status"].startswith(UNREADABLE) for receipt in receipts):
        causes = [
            f"{catalogue.origin}, row {row} ({receipt['name']}): "
            + receipt["status"].partition(": ")[2]
            for row, receipt in enumerate(receipts, 1)
        ]
        raise InputError("\n".join([some_of(causes, 5, "\n"), *catalogue.warnings]))


def _unused_bands(receipts: list[Receipt]) -> list[str]:
    unused = [f"{r['name']} ({band})" for r in receipts for band in r.get("unused_bands", ())]
    warning = (
        f"These bands were not used: {some_of(unused)}. A band needs 200 usable pixels, and "
        "Sersic light is fitted in one band alone."
    )
    return [warning] * bool(unused)
