"""What a worker does for a block of lenses that a network alone is to fit."""

import hashlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sbi_lens.analyses.images.lens_job import PASSED_ON, UNREADABLE, Lens, LensJob, geometry, listed
from sbi_lens.cosmography.gaussian_lenses import as_gaussians
from sbi_lens.cosmography.network_files import KINDS, NetworkFiles
from sbi_lens.errors import InputError
from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.fit.fitter import leading_band, stated_quasar
from sbi_lens.imaging.fit.peaks import shows_quasar
from sbi_lens.imaging.mocks.cutouts import mock_cutout
from sbi_lens.imaging.model.scene import turned
from sbi_lens.imaging.network.marks import cutout_marks, mock_marks
from sbi_lens.imaging.network.pictures import network_picture
from sbi_lens.imaging.network.posterior import NetworkFits, NetworkFitter, batch_size
from sbi_lens.imaging.network.stamps import binning, cutout_stamp, has_points, mock_stamps
from sbi_lens.inference.results import OK
from sbi_lens.io.cutouts import open_lens, stored_mocks
from sbi_lens.runtime.blocks import Receipt
from sbi_lens.runtime.columns import Columns, concatenate, split, take, to_device
from sbi_lens.runtime.devices import CPU, torch_threads

CUTOUTS_IN_A_BLOCK, _PICTURES = 100, 200  # the latter of each: ok, and not


class Batch(NamedTuple):
    """Lenses of one kind."""

    rows: list[int]  # in their block
    stamps: Columns
    marks: Columns


@dataclass(frozen=True)
class NetworkJob:
    job: LensJob
    n_lenses: int  # in all blocks

    @property
    def files(self) -> NetworkFiles:
        return NetworkFiles(self.job.files.result)

    def fingerprint(self, block: Sequence[Lens]) -> str:
        """A store's stamp and row say all about its lenses."""
        some = block[:1] if block[0]["store"] else block
        parts = [len(block), *((lens["name"], self.job.fingerprint(lens)) for lens in some)]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]

    @staticmethod
    def fitted(receipt: Receipt) -> list[str]:
        pairs = zip(receipt["names"], receipt["statuses"], strict=True)
        return [name for name, status in pairs if not status.startswith((UNREADABLE, "failed"))]

    def __call__(self, numbered: tuple[int, Sequence[Lens]]) -> Receipt:
        (number, block), start = numbered, time.process_time()
        receipt: Receipt = {"input": self.fingerprint(block), "first": block[0]["row"]}
        receipt |= {"names": [lens["name"] for lens in block], "statuses": [""] * len(block)}
        receipt |= {"frames": [], "pictures": {}}
        receipt["apertures"] = {
            row: x["apertures"] for row, x in enumerate(block) if x["apertures"]
        }
        parts, arrays = dict[str, list[Columns]](), Columns()
        spare = dict.fromkeys((True, False), math.ceil(_PICTURES * len(block) / self.n_lenses))
        read = self._mocks if block[0]["store"] else self._cutouts
        with torch_threads(1):
            for batch in read(block, receipt):
                quasar, settings = bool(batch.marks["quasar"][0]), self.job.settings
                network, real = self.job.networks(quasar), not block[0]["store"]
                fitter = NetworkFitter(network, settings.prior, settings.model, real)
                fits, kind = fitter(batch.stamps, batch.marks), KINDS[quasar]
                prior = fits.prior.model_dump(mode="json", exclude_unset=True)
                receipt.setdefault(kind, {"rows": [], "prior": prior})["rows"] += batch.rows
                parts.setdefault(kind, []).append(_described(fits, batch, receipt["frames"], kind))
                for place, (row, status) in enumerate(zip(batch.rows, fits.statuses, strict=True)):
                    receipt["statuses"][row] = status
                    if spare[status == OK] and not status.startswith("no data"):
                        spare[status == OK] -= 1
                        arrays |= _pictured(fits, batch, place, receipt["pictures"])
        for listing in parts.values():
            arrays |= concatenate(listing)
        given = {name: [lens[name] for lens in block] for name in PASSED_ON}
        given["seconds"] = [round((time.process_time() - start) / len(block), 5)] * len(block)
        arrays |= {f"given.{k}": torch.tensor(v, dtype=torch.float64) for k, v in given.items()}
        self.files.write(number, arrays)
        return receipt

    def _mocks(self, block: Sequence[Lens], receipt: Receipt) -> Iterator[Batch]:
        simulator, mocks = stored_mocks(block[0], len(block))
        receipt["frames"].append(_frame(mock_cutout(simulator, take(mocks, slice(1)))))
        for number, part in enumerate(split(mocks, size := batch_size(self.job.device))):
            rows, part = range(len(block))[number * size :][:size], to_device(part, self.job.device)
            yield Batch(list(rows), mock_stamps(simulator, part), mock_marks(simulator, part))

    def _cutouts(self, block: Sequence[Lens], receipt: Receipt) -> Iterator[Batch]:
        """Whatever goes wrong with a lens becomes its status, and stops no other."""
        found = dict[bool, list[tuple[int, Columns, Columns]]]()
        for row, lens in enumerate(block):
            receipt["frames"].append({})
            try:
                cutout = leading_band(open_lens(lens, CPU).bands)
                quasar = stated_quasar(cutout, self.job.settings.prior)
                stamp = cutout_stamp(cutout)
                if quasar is None:
                    quasar = has_points(stamp) and shows_quasar(cutout)
                made = stamp, cutout_marks(cutout, quasar)
            except InputError as error:
                receipt["statuses"][row] = f"{UNREADABLE}: {error}"
            except Exception as error:
                receipt["statuses"][row] = f"failed: {type(error).__name__}: {error}"
            else:
                receipt["frames"][row] = _frame(cutout)
                found.setdefault(quasar, []).append((row, *made))
        for rows, *parts in (zip(*each, strict=True) for each in found.values()):
            yield Batch(list(rows), *(to_device(concatenate(x), self.job.device) for x in parts))


def _frame(cutout: Cutout) -> dict[str, Any]:
    whole = {"to_sky": cutout.origin.to_sky, "shape": cutout.origin.shape}
    return geometry(cutout) | whole | {"shift": [0, 0]}


def _described(fits: NetworkFits, batch: Batch, frames: list[dict], kind: str) -> Columns:
    """The arrays of these lenses, on the sky."""
    own = [frames[row % len(frames)] for row in batch.rows]

    def column(values: list) -> Tensor:
        return torch.tensor(values, device=fits.draws["gamma"].device)[:, None]

    draws = turned(
        fits.draws, column([complex(*f["turn"]) for f in own]), column([f["mirrored"] for f in own])
    )
    blank = 10 ** (0.4 * (column([f["zero_point"] for f in own]) - batch.stamps["depth"][:, None]))
    squares = column([binning(frame["pixel_scale"]) for frame in own])
    draws["sky_level"] = draws["background"] * blank / squares**2
    ok = torch.tensor([status == OK for status in fits.statuses])
    values = {
        k: v.where(ok, math.nan) if k.endswith("_err") else v for k, v in listed(draws).items()
    }
    values |= fits.values | {"quasar": batch.marks["quasar"].long()}
    gaussians = as_gaussians(draws, batch.marks["delays"].norm(dim=1))
    arrays = {f"distance.{kind}.delay": gaussians.pop("distance.delay")}
    arrays |= {f"{kind}.{name}": found for name, found in gaussians.items()}
    return to_device(arrays | {f"value.{kind}.{name}": v for name, v in values.items()}, CPU)


def _pictured(fits: NetworkFits, batch: Batch, place: int, shown: dict) -> Columns:
    scene = {name: values[place].median()[None] for name, values in fits.draws.items()}
    if not all(values.isfinite().all() for values in scene.values()):
        return {}
    stamp = take(batch.stamps, slice(place, place + 1))
    arrays, middle = network_picture(stamp, scene)
    row, scale = batch.rows[place], stamp["pixel_scale"].item()
    shown[row] = {"pixel_scale": scale, "centre": [middle.real, middle.imag]}
    return {f"picture{row}.{name}": values for name, values in arrays.items()}
