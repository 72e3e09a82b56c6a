"""Writing a result so that H0 stays hidden, and lifting that."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from sbi_lens.cosmography.blinding import MARK, blinded, is_blinded, seal, unseal
from sbi_lens.cosmography.lens_files import LensFiles
from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import InputError
from sbi_lens.inference.posterior import Posterior
from sbi_lens.io.results import save_result
from sbi_lens.report.lens_page import lens_page
from sbi_lens.runtime.files import replacing, write_text

_SEALED = "sealed.bin"


def blind_folder(folder: Path) -> None:
    """Before any work, so that no distance is ever written in the open. It lasts until lifted."""
    write_text(folder / MARK, "H0 and distances are hidden. To see them: sbi-lens unblind FOLDER\n")


def publish(result: LensResult) -> LensResult:
    """Saves the result, and returns as much of it as may be seen."""
    if is_blinded(result.path):
        whole = {
            "summary": result.summary,
            "draws": {name: values.tolist() for name, values in result.posterior.draws.items()},
            "lenses": result.lenses.astype(object)
            .where(result.lenses.notna(), None)
            .to_dict("list"),
        }
        with replacing(result.path / _SEALED) as partial:
            partial.write_bytes(seal(json.dumps(whole, default=str).encode()))
        posterior, lenses = blinded(result.posterior, result.lenses)
        summary = {name: value for name, value in result.summary.items() if name != "metrics"}
        summary |= {"parameters": posterior.summary, "true_h0": None, "blinded": True}
        result = replace(result, summary=summary, posterior=posterior, lenses=lenses)
    save_result(result, lens_page(result))
    return result


def unblind(path: str | Path) -> LensResult:
    """Rewrites a blinded result folder with its H0 and distances. Nothing is fitted again."""
    folder = Path(path)
    if not (folder / _SEALED).exists():
        raise InputError(f"{folder} holds no finished, blinded result.")
    whole = json.loads(unseal((folder / _SEALED).read_bytes()))
    draws = {name: np.array(values) for name, values in whole["draws"].items()}
    cells = {
        k: [np.nan if cell is None else cell for cell in v] for k, v in whole["lenses"].items()
    }
    lenses = pd.DataFrame(cells).astype({"n_images": "Int64"} | whole["summary"].get("carried", {}))
    posterior = Posterior(draws, whole["summary"]["diagnostics"])
    (folder / MARK).unlink(missing_ok=True)
    LensFiles(folder).rewrite()
    result = publish(LensResult(folder, whole["summary"], posterior, lenses))
    (folder / _SEALED).unlink()
    return result
