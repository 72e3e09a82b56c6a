"""What a worker does for one lens: opens its files, fits it, and writes its draws."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sbi_lens.analyses.estimators import ImageNetworks
from sbi_lens.analyses.images.config import ImageConfig
from sbi_lens.cosmography.distances import Distance
from sbi_lens.cosmography.lens_files import LensFiles
from sbi_lens.errors import InputError
from sbi_lens.imaging.fit.fitter import LensFit, LensFitter
from sbi_lens.imaging.fit.settings import Method
from sbi_lens.imaging.model.scene import turned
from sbi_lens.inference.posterior import PERCENTILES
from sbi_lens.inference.results import OK
from sbi_lens.io.cutouts import Observation, open_cutout
from sbi_lens.io.fits_files import split_extension
from sbi_lens.io.image_catalogue import FILES, KINEMATICS
from sbi_lens.io.lenstronomy import to_lenstronomy
from sbi_lens.runtime.blocks import Receipt
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.devices import torch_threads
from sbi_lens.runtime.random import Random

UNREADABLE = "unreadable"
_PASSED_ON = ("z_lens", "z_source", "kappa_ext", "kappa_ext_err", *KINEMATICS)
_LISTED = ("theta_e", "gamma", "e1", "e2", "gamma1", "gamma2", "center_x", "center_y")


def fingerprint(row: Mapping[str, Any]) -> int:
    """Changes when the row or one of its files does."""
    stamps = [_stamp(Path(split_extension(row[name])[0])) for name in FILES if row[name]]
    return zlib.crc32(repr([sorted(row.items()), stamps]).encode())


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


@dataclass(frozen=True)
class LensJob:
    settings: ImageConfig
    method: Method
    networks: ImageNetworks
    files: LensFiles
    device: torch.device

    def __call__(self, row: Mapping[str, Any]) -> Receipt:
        """Whatever goes wrong with a lens becomes its status, and stops no other."""
        settings, arrays = self.settings, Columns()
        fitter = LensFitter(
            self.networks, self.method, settings.prior, settings.model, settings.sampling
        )
        try:
            with torch_threads(1):
                seen = open_cutout(row, self.device)
                # Seeded by its pixels, a lens gives the same result in any row of any catalogue.
                stream = zlib.crc32(seen.cutout.image.cpu().numpy().tobytes())
                fit = fitter(seen.cutout, Random(settings.seed, "lens", stream, self.device))
                receipt, arrays = _describe(fit, seen, row)
        except InputError as error:
            receipt = {"status": f"{UNREADABLE}: {error}"}
        except Exception as error:
            receipt = {"status": f"failed: {type(error).__name__}: {error}"}
        self.files.write(row["row"], arrays)
        return {"name": row["name"], "input": fingerprint(row)} | receipt


def _describe(fit: LensFit, seen: Observation, row: Mapping[str, Any]) -> tuple[Receipt, Columns]:
    arrays = {f"picture.{name}": pixels.float() for name, pixels in fit.pictures.items()}
    if not fit.draws:
        return {"status": fit.status}, arrays
    rotation, mirrored = complex(*seen.to_sky[:, 0]), bool(np.linalg.det(seen.to_sky) < 0)
    best, draws = (turned(s, rotation / abs(rotation), mirrored) for s in (fit.best, fit.draws))
    arrays |= {f"draw.{name}": values.float() for name, values in draws.items()}
    values = {"n_images": best["image_x"].shape[1]} | fit.diagnostics
    values |= {"quasar": int("image_mag" in best)} | {name: row[name] for name in _PASSED_ON}
    for name in _LISTED:
        lower, values[name], upper = np.percentile(draws[name], PERCENTILES).tolist()
        values[f"{name}_err"] = (upper - lower) / 2
    if fit.status == OK and "ddt_model" in draws:
        distance = Distance.of_lens(row, draws)
        arrays["distance.log_likelihood"] = torch.from_numpy(distance.log_likelihood).float()
    receipt: Receipt = {
        "status": fit.status,
        "values": {k: v for k, v in values.items() if math.isfinite(v)},
    }
    if all(column.isfinite().all() for column in best.values()):
        shape = seen.cutout.image.shape
        receipt["lenstronomy"] = to_lenstronomy(best, seen.cutout.zero_point, seen.to_sky, shape)
    return receipt, arrays
