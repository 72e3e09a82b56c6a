"""The two files that a fit of images keeps for each lens, numbered by its row from 0."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sbi_lens.cosmography.distances import Distance
from sbi_lens.engine.blocks import finished_blocks, receipt_path
from sbi_lens.engine.columns import Columns
from sbi_lens.engine.files import read_json
from sbi_lens.engine.tensor_files import read_tensors, write_tensors


def summary_of(receipt: dict[str, Any]) -> dict[str, Any]:
    """A lens's row of lenses.csv, but for its distance."""
    return {"name": receipt["name"], "status": receipt["status"]} | receipt.get("values", {})


@dataclass(frozen=True)
class LensFiles:
    result: Path

    @property
    def folder(self) -> Path:
        return self.result / "lenses"

    def receipt(self, row: int) -> dict[str, Any]:
        return read_json(receipt_path(self.folder, row))

    def write(self, row: int, arrays: Columns) -> None:
        write_tensors(self._arrays(row), "result", {}, arrays)

    def read(self, row: int, group: str) -> Columns:
        """The lens's `draw`, `picture` or `distance` arrays."""
        arrays = read_tensors(self._arrays(row), "result")[1]
        return {k.partition(".")[2]: v for k, v in arrays.items() if k.startswith(f"{group}.")}

    def distance(self, row: int) -> Distance | None:
        if not (arrays := self.read(row, "distance")):
            return None
        values = self.receipt(row)["values"]
        table = arrays["log_likelihood"].double().numpy()
        return Distance(values["z_lens"], values["z_source"], table)

    def rows(self) -> list[int]:
        """Those that are finished."""
        return finished_blocks(self.folder)

    def forget(self, row: int) -> None:
        receipt_path(self.folder, row).unlink()
        self._arrays(row).unlink(missing_ok=True)

    def _arrays(self, row: int) -> Path:
        return self.folder / f"{row}.safetensors"
