"""Publishing a result of lenses so that H0 stays hidden, and lifting that."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from sbi_lens.cosmography.blinding import MARK, SEALED, blinded, is_blinded, seal, unseal
from sbi_lens.cosmography.lens_files import ARRAYS, RECEIPTS, SETTINGS, LensFiles
from sbi_lens.cosmography.network_files import BLOCK_ARRAYS, BLOCKS, NetworkFiles
from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import InputError
from sbi_lens.inference.posterior import Posterior
from sbi_lens.io.results import FILES, save_result
from sbi_lens.io.unlisted import recognise
from sbi_lens.report.lens_page import lens_page
from sbi_lens.runtime.output import SUMMARY, Output
from sbi_lens.workflows.outputs import earlier

RESULT = dict.fromkeys((SEALED, *FILES, MARK), 1)


def withdraw(output: Output) -> None:
    """Removes a result that is being replaced, so that `unblind` cannot publish it."""
    output.remove([SUMMARY, *(name for name in RESULT if name != MARK)])


def reseal(output: Output) -> None:
    """Writes each lens's distance as the folder's mark now asks: sealed, or open."""
    for kind in (LensFiles, NetworkFiles):
        files = kind(output.path)
        files.rewrite(files.finished(output.length(kind.arrays)))


def publish(result: LensResult, output: Output, known: Sequence[int] = ()) -> LensResult:
    """Saves the result, and returns as much of it as may be seen. `known` is as for `blinded`."""
    kept = [MARK, *(SETTINGS, RECEIPTS, ARRAYS, BLOCKS, BLOCK_ARRAYS) * result.from_images]
    with output.publishing(earlier(output, kept)) as staged:
        if is_blinded(result.path):
            staged(SEALED).write_bytes(seal(_as_json(result).encode()))
            posterior, lenses = blinded(result.posterior, result.lenses, known)
            summary = {name: value for name, value in result.summary.items() if name != "metrics"}
            summary |= {"parameters": posterior.summary, "true_h0": None, "blinded": True}
            result = replace(result, summary=summary, posterior=posterior, lenses=lenses)
        save_result(result, lens_page(result), staged)
    return result


def unblind(path: str | Path) -> LensResult:
    """Rewrites a blinded result folder with its H0 and distances. Nothing is fitted again."""
    folder = Path(path)
    refusal = InputError(f"{folder} holds no finished, blinded result.")
    if not folder.is_dir():
        raise refusal
    with Output.claim(folder, recognise) as output:
        # With the mark gone, an earlier call was stopped on its way.
        if not output.holds(SEALED) or (is_blinded(folder) and not output.holds(SUMMARY)):
            raise refusal
        result = _from_json(folder, unseal((folder / SEALED).read_bytes()))
        output.remove([MARK])
        reseal(output)
        with output.publishing([SUMMARY]) as staged:
            save_result(result, lens_page(result), staged)
        output.remove([SEALED])
    return result


def _as_json(result: LensResult) -> str:
    cells = result.lenses.astype(object).where(result.lenses.notna(), None)
    draws = {name: values.tolist() for name, values in result.posterior.draws.items()}
    whole = {"summary": result.summary, "draws": draws, "lenses": cells.to_dict("list")}
    return json.dumps(whole, default=str)


def _from_json(folder: Path, content: bytes) -> LensResult:
    whole = json.loads(content)
    draws = {name: np.array(values) for name, values in whole["draws"].items()}
    cells = {
        k: [np.nan if cell is None else cell for cell in v] for k, v in whole["lenses"].items()
    }
    lenses = pd.DataFrame(cells).astype({"n_images": "Int64"} | whole["summary"].get("carried", {}))
    posterior = Posterior(draws, whole["summary"]["diagnostics"])
    return LensResult(folder, whole["summary"], posterior, lenses)
