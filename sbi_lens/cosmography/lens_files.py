"""The two files that a fit of images keeps for each lens, numbered by its row from 0."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load, save

from sbi_lens.cosmography.blinding import is_blinded, seal, unseal
from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.distances import Distance
from sbi_lens.imaging.data.picture import BandPicture
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.results import OK
from sbi_lens.runtime.blocks import finished_blocks, receipt_path
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.files import json_or_empty, read_json, write_json
from sbi_lens.runtime.tensor_files import holds_tensors, read_tensors, write_tensors

SETTINGS, RECEIPTS, ARRAYS = "lenses/settings.json", "lenses/{}.json", "lenses/{}.safetensors"
_SECRETS, _SEALED = ("distance.", "draw.ddt_"), "sealed"


class NumberedFiles:
    """A receipt and some arrays for each number."""

    arrays: ClassVar[str]

    def __init__(self, result: Path) -> None:
        self.result, self.folder = result, (result / self.arrays).parent

    def receipt(self, number: int) -> dict[str, Any]:
        return read_json(receipt_path(self.folder, number))

    def write(self, number: int, arrays: Columns) -> None:
        """In a blinded folder, distances are sealed."""
        secrets = {k: v.contiguous() for k, v in arrays.items() if k.startswith(_SECRETS)}
        if secrets and is_blinded(self.result):
            sealed = torch.frombuffer(bytearray(seal(save(secrets))), dtype=torch.uint8)
            arrays = {k: v for k, v in arrays.items() if k not in secrets} | {_SEALED: sealed}
        write_tensors(self._path(number), "result", {}, arrays)

    def unsealed(self, number: int, secrets: bool = True) -> Columns:
        arrays = read_tensors(self._path(number), "result")[1]
        sealed = arrays.pop(_SEALED, None)
        if sealed is None or not secrets:
            return arrays
        return arrays | load(unseal(sealed.numpy().tobytes()))

    def rewrite(self, numbers: Iterable[int]) -> None:
        """After the folder has been blinded, or that has been lifted."""
        for number in numbers:
            self.write(number, self.unsealed(number))

    def finished(self, stop: float = math.inf) -> dict[int, dict[str, Any]]:
        """The receipts of the numbers before `stop` that have both files whole."""
        numbers = (number for number in finished_blocks(self.folder) if number < stop)
        found = {number: json_or_empty(receipt_path(self.folder, number)) for number in numbers}
        return {k: v for k, v in found.items() if v and holds_tensors(self._path(k), "result")}

    def forget(self, number: int) -> None:
        receipt_path(self.folder, number).unlink(missing_ok=True)
        self._path(number).unlink(missing_ok=True)

    def _path(self, number: int) -> Path:
        return self.result / self.arrays.format(number)


class LensFiles(NumberedFiles):
    arrays = ARRAYS

    def has(self, row: int) -> bool:
        return receipt_path(self.folder, row).exists()

    def read(self, row: int, group: str) -> Columns:
        """A group of the lens's arrays, such as `draw`, without any that are sealed."""
        return group_of(read_tensors(self._path(row), "result")[1], group)

    def pictures(self, row: int) -> list[BandPicture]:
        """One for each band, from the leading one."""
        arrays, bands = (
            read_tensors(self._path(row), "result")[1],
            self.receipt(row).get("bands", [{}]),
        )
        groups = [group_of(arrays, picture_group(number)) for number in range(len(bands))]
        return [
            BandPicture({name: values.numpy() for name, values in group.items()}, band, bands[0])
            for group, band in zip(groups, bands, strict=True)
            if group
        ]

    def constraints(self, row: int, receipt: dict[str, Any], prior: ScenePrior) -> LensConstraints:
        """Its values are the lens's row of lenses.csv, but for the distance."""
        values = {"name": receipt["name"], "status": receipt["status"]} | receipt.get("values", {})
        if values["status"] != OK:
            return LensConstraints(values, None)
        arrays, distance = self.unsealed(row), None
        if table := group_of(arrays, "distance"):
            log_likelihood = table["log_likelihood"].double().numpy()
            distance = Distance(values["z_lens"], values["z_source"], log_likelihood)
        draws = {
            name: v for name, v in group_of(arrays, "draw").items() if name in LensConstraints.USES
        }
        if "prior" in receipt:
            prior = ScenePrior(**dict(prior) | receipt["prior"])
        draws = {name: column.clone() for name, column in draws.items()}
        return LensConstraints(values, distance, draws, prior, apertures=receipt.get("apertures"))

    def move(self, row: int, to: int, name: str) -> None:
        """To a row that is free. A kill costs this one lens at most."""
        receipt = self.receipt(row) | {"name": name}
        receipt_path(self.folder, row).unlink()
        self._path(row).replace(self._path(to))
        write_json(receipt_path(self.folder, to), receipt)


def picture_group(band: int) -> str:
    return f"picture{band or ''}"


def group_of(arrays: Columns, group: str) -> Columns:
    prefix = f"{group}."
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
