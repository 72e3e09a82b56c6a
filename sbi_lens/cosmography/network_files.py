"""The two files that a network's fit keeps for each block of lenses."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.gaussian_lenses import GaussianLens, GaussianLenses
from sbi_lens.cosmography.lens_files import LensFiles, NumberedFiles, group_of
from sbi_lens.imaging.data.picture import BandPicture
from sbi_lens.imaging.data.registration import Origin
from sbi_lens.imaging.model.lenstronomy import to_lenstronomy
from sbi_lens.imaging.model.scene import with_images
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.results import OK
from sbi_lens.runtime.blocks import Receipt, finished_blocks

BLOCKS, BLOCK_ARRAYS = "network/{}.json", "network/{}.safetensors"
KINDS = ("galaxies", "quasars")


@dataclass(frozen=True)
class Block:
    """Its receipt lists each lens's `names`, `statuses` and `frames`, or one frame for them all.

    For each kind of lens it has their `rows` in the block, and their `prior`. Arrays hold that
    kind's `KIND.mean.NAME` and so on, and `KIND.value.NAME`; and `pictureROW.NAME` for some rows.
    """

    receipt: Receipt
    arrays: dict[str, Any]

    @cached_property
    def gaussians(self) -> dict[int, GaussianLens]:
        found = dict[int, GaussianLens]()
        for kind in (kind for kind in KINDS if kind in self.receipt):
            own = group_of(self.arrays, kind) | {
                f"distance.{k}": v
                for k, v in group_of(group_of(self.arrays, "distance"), kind).items()
            }
            among = GaussianLenses(own, ScenePrior(**self.receipt[kind]["prior"]))
            rows = enumerate(self.receipt[kind]["rows"])
            found |= {row: GaussianLens(among, place) for place, row in rows}
        return found

    def frame(self, row: int) -> dict[str, Any]:
        return self.receipt["frames"][row % len(self.receipt["frames"])]

    def pictures(self, row: int) -> list[BandPicture]:
        arrays = {k: v.numpy() for k, v in group_of(self.arrays, f"picture{row}").items()}
        if not arrays:
            return []
        geometry = self.frame(row) | self.receipt["pictures"][str(row)]
        return [BandPicture(arrays, geometry, geometry)]

    def constraints(self) -> Iterator[LensConstraints]:
        receipt, listed = self.receipt, dict[int, dict]()
        given = {name: values.tolist() for name, values in group_of(self.arrays, "given").items()}
        for kind in (kind for kind in KINDS if kind in receipt):
            own = {k: v.tolist() for k, v in group_of(self.arrays, f"value.{kind}").items()}
            each = (dict(zip(own, cells, strict=True)) for cells in zip(*own.values(), strict=True))
            listed |= dict(zip(receipt[kind]["rows"], each, strict=True))
        for row, (name, status) in enumerate(
            zip(receipt["names"], receipt["statuses"], strict=True)
        ):
            values = {k: v[row] for k, v in given.items() if v[row] == v[row]} | listed.get(row, {})
            values |= {"name": name, "status": status, "method": "neural"}
            values |= {"bands": band} if (band := self.frame(row).get("band")) else {}
            if status == OK:
                yield LensConstraints.of_network(
                    values, self.gaussians[row], receipt["apertures"].get(str(row))
                )
            else:
                yield LensConstraints(values, None)


class NetworkFiles(NumberedFiles):
    arrays = BLOCK_ARRAYS

    def __init__(self, result: Path) -> None:
        super().__init__(result)
        self._held: tuple[int, Block] | None = None

    def constraints(self) -> list[LensConstraints]:
        blocks = (Block(self.receipt(n), self.unsealed(n)) for n in finished_blocks(self.folder))
        return [lens for block in blocks for lens in block.constraints()]

    def pictured(self) -> list[int]:
        receipts = map(self.receipt, finished_blocks(self.folder))
        return [r["first"] + int(row) for r in receipts for row in r["pictures"]]

    def find(self, row: int) -> tuple[Block, int]:
        """A lens's block, without what is sealed, and its row in that."""
        number, place = divmod(row, self._size)
        if not self._held or self._held[0] != number:
            self._held = number, Block(self.receipt(number), self.unsealed(number, False))
        return self._held[1], place

    def model(self, row: int) -> dict[str, Any] | None:
        """The mean scene, as lenstronomy's keywords."""
        block, place = self.find(row)
        if not (lens := block.gaussians.get(place)):
            return None
        frame, scene = block.frame(place), with_images(lens.among.means(lens.row))
        return to_lenstronomy(scene, Origin(frame["to_sky"], frame["shape"]), frame["zero_point"])

    @cached_property
    def _size(self) -> int:
        return len(self.receipt(0)["names"])


def constraints_in(folder: Path, n_lenses: int, prior: ScenePrior) -> list[LensConstraints]:
    """Of each lens of a fit of images. A fit of its pixels takes the place of the network's."""
    files, quick = LensFiles(folder), NetworkFiles(folder).constraints()
    rows = finished_blocks(files.folder) if quick else range(n_lenses)
    found = {row: files.constraints(row, files.receipt(row), prior) for row in rows}
    for lens in found.values() if quick else ():
        lens.values["method"] = "refined"
    return [found.get(row) or quick[row] for row in range(n_lenses)]
