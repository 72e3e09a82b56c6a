"""A result's lenses as files for other tools."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Literal, get_args

from PIL import Image

from sbi_lens.analyses.loading import ConfigLike, load_image_config
from sbi_lens.cosmography.blinding import is_blinded
from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import InputError, some_of
from sbi_lens.inference.results import OK
from sbi_lens.io import coolest
from sbi_lens.io.distance_tables import read_distances
from sbi_lens.io.fits_export import as_fits
from sbi_lens.io.hierarc import to_hierarc
from sbi_lens.io.results import load_as_result
from sbi_lens.report.lens_picture import lens_picture
from sbi_lens.runtime.output import ELSEWHERE, Output
from sbi_lens.workflows.outputs import resuming

Format = Literal["fits", "png", "coolest", "hierarc"]
_SIDE = 360  # pixels, of each panel
_RECORD = ".sbi-lens-export.json"  # apart from a result's, whose folder it may share
_LIKELIHOODS = "hierarc.json"


@dataclass(frozen=True)
class Exported:
    path: Path
    files: list[Path]
    skipped: list[str]  # lenses with nothing to write

    def __repr__(self) -> str:
        lines = [f"{self.path}: wrote {len(self.files):,} files"]
        missing = f"Warning: these lenses have nothing to write: {some_of(self.skipped)}."
        return "\n".join(lines + [missing] * bool(self.skipped))


def export(
    result: str | Path | LensResult,
    *,
    format: Format,
    out: str | Path,
    lenses: Sequence[str | int] | None = None,
    config: ConfigLike = None,
    overwrite: bool = False,
) -> Exported:
    """The lenses of a fit of images, or those named, as files in the folder `out`.

    `fits` has the data, the lens's light, the arcs, the residuals and the source. `png` has the
    report's picture, larger. `coolest` has the best model. `hierarc` is one file of likelihoods,
    for the `config`'s kind of anisotropy or else the fit's, and also takes a table for `fit_h0`.
    """
    if format not in get_args(Format):
        raise InputError(f"There is no format {format!r}. Choose {' or '.join(get_args(Format))}.")
    if format == "hierarc":
        content, skipped = _likelihoods(result, lenses, config)
        written = _write(Path(out), [_LIKELIHOODS], [(_LIKELIHOODS, content)], overwrite)
        return Exported(Path(out), written, skipped)
    if config is not None:
        raise InputError("--config is only for --format hierarc. Leave it out.")
    fit, skipped = _loaded(result), []
    names = fit.lenses["name"]
    stems = names.map(lambda name: re.sub(r"[^\w+-]+", "_", name)[:100])
    # The row tells apart names that would share a file, even where letter case does not count.
    stems = stems.where(
        ~stems.str.casefold().duplicated(keep=False), stems + "." + stems.index.astype(str)
    )
    rows = dict.fromkeys(fit.row_of(lens) for lens in (lenses or range(len(names))))

    def files() -> Iterable[tuple[str, bytes]]:
        for row in rows:
            made = _FILES_OF[format](fit, row, stems[row])
            skipped.extend([] if made else [names[row]])
            yield from made.items()

    endings = coolest.ENDINGS if format == "coolest" else [f".{format}"]
    wanted = [stems[row] + ending for row in rows for ending in endings]
    return Exported(Path(out), _write(Path(out), wanted, files(), overwrite), skipped)


def _loaded(result: str | Path | LensResult) -> LensResult:
    return result if isinstance(result, LensResult) else load_as_result(LensResult, Path(result))


def _write(
    folder: Path, names: Collection[str], files: Iterable[tuple[str, bytes]], overwrite: bool
) -> list[Path]:
    written = []
    with Output.claim(folder, record=_RECORD) as output, resuming(False):
        output.check_free(dict.fromkeys(names, 1))
        if not overwrite and (there := next(filter(output.finished, names), None)):
            raise InputError(f"{folder / there} exists. {ELSEWHERE}")
        with output.publishing() as staged:
            for name, content in files:
                staged(name).write_bytes(content)
                written.append(folder / name)
    return written


def _images(fit: LensResult, row: int, stem: str) -> dict[str, bytes]:
    if not (bands := fit.pictures(row)) or "source" not in bands[0].arrays:
        return {}
    cards = {"OBJECT": fit.lenses["name"][row], "STATUS": fit.lenses["status"][row]}
    as_fits(bands, cards).writeto(buffer := BytesIO())
    return {f"{stem}.fits": buffer.getvalue()}


def _picture(fit: LensResult, row: int, stem: str) -> dict[str, bytes]:
    if not (bands := fit.pictures(row)):
        return {}
    Image.fromarray(lens_picture(bands, _SIDE)).save(buffer := BytesIO(), "png")
    return {f"{stem}.png": buffer.getvalue()}


def _model(fit: LensResult, row: int, stem: str) -> dict[str, bytes]:
    if not (bands := fit.pictures(row)) or "source" not in bands[0].arrays:
        return {}
    cells = {str(name): value for name, value in fit.lenses.iloc[row].dropna().items()}
    return coolest.to_coolest(fit.lenstronomy(row), bands[0], cells, stem)


_FILES_OF: dict[str, Callable[[LensResult, int, str], dict[str, bytes]]] = {
    "fits": _images,
    "png": _picture,
    "coolest": _model,
}


def _likelihoods(
    source: str | Path | LensResult, wanted: Sequence[str | int] | None, config: ConfigLike
) -> tuple[bytes, list[str]]:
    """And the names of the lenses that have none, or that their fit left out."""
    anisotropy = load_image_config(config, None, None).model.anisotropy
    if isinstance(source, LensResult) or Path(source).is_dir():
        fit = _loaded(source)
        if is_blinded(fit.path):
            raise InputError(f"{fit.path} is blinded, and these files would show its distances.")
        if config is None:
            anisotropy = fit.summary["settings"]["model"].get("anisotropy", anisotropy)
        lenses, used = fit.constraints(), (fit.lenses["status"] == OK).tolist()
    else:
        lenses = read_distances(source, None)[1]
        used = [True] * len(lenses)
    names = [lens.values["name"] for lens in lenses]
    if absent := [k for k in wanted or () if k not in names and k not in range(len(names))]:
        raise InputError(f"There is no lens {absent[0]!r}.")
    rows = [row for row, name in enumerate(names) if not wanted or {row, name} & set(wanted)]
    found = {row: used[row] and to_hierarc(lenses[row], anisotropy) for row in rows}
    content = json.dumps(list(filter(None, found.values())))
    return content.encode(), [names[row] for row in rows if not found[row]]
