"""A result's lenses as files for other tools."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from PIL import Image

from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import InputError, some_of
from sbi_lens.io.fits_export import as_fits
from sbi_lens.io.results import load_as_result
from sbi_lens.report.lens_picture import lens_picture
from sbi_lens.runtime.output import ELSEWHERE, Output
from sbi_lens.workflows.outputs import resuming

Format = Literal["fits", "png"]
_SIDE = 360  # pixels, of each panel
_RECORD = ".sbi-lens-export.json"  # apart from a result's, whose folder it may share


@dataclass(frozen=True)
class Exported:
    path: Path
    files: list[Path]
    skipped: list[str]  # lenses with nothing to write

    def __repr__(self) -> str:
        lines = [f"{self.path}: wrote {len(self.files):,} files"]
        missing = f"Warning: these lenses have no model images: {some_of(self.skipped)}."
        return "\n".join(lines + [missing] * bool(self.skipped))


def export(
    result: str | Path | LensResult,
    *,
    format: Format,
    out: str | Path,
    lenses: Sequence[str | int] | None = None,
    overwrite: bool = False,
) -> Exported:
    """One file for each lens of a fit of images, or for those named, in the folder `out`.

    `fits` has the data, the lens's light, the arcs, the residuals and the source. `png` has the
    report's picture, larger.
    """
    if format not in get_args(Format):
        raise InputError(f"There is no format {format!r}. Choose {' or '.join(get_args(Format))}.")
    if not isinstance(result, LensResult):
        result = load_as_result(LensResult, Path(result))
    names, folder = result.lenses["name"], Path(out)
    stems = names.map(lambda name: re.sub(r"[^\w+-]+", "_", name)[:100])
    # The row tells apart names that would share a file, even where letter case does not count.
    stems = stems.where(
        ~stems.str.casefold().duplicated(keep=False), stems + "." + stems.index.astype(str)
    )
    rows = [result.row_of(lens) for lens in (lenses or range(len(names)))]
    files = {row: f"{stems[row]}.{format}" for row in rows}
    written, skipped = [], []
    with Output.claim(folder, record=_RECORD) as output, resuming(False):
        output.check_free(dict.fromkeys(files.values(), 1))
        if not overwrite and (there := next(filter(output.finished, files.values()), None)):
            raise InputError(f"{folder / there} exists. {ELSEWHERE}")
        with output.publishing() as staged:
            for row, file in files.items():
                bands = result.pictures(row)
                if not bands or (format == "fits" and "source" not in bands[0].arrays):
                    skipped.append(names[row])
                    continue
                if format == "fits":
                    cards = {"OBJECT": names[row], "STATUS": result.lenses["status"][row]}
                    as_fits(bands, cards).writeto(staged(file), overwrite=True)
                else:
                    Image.fromarray(lens_picture(bands, _SIDE)).save(staged(file), "png")
                written.append(folder / file)
    return Exported(folder, written, skipped)
