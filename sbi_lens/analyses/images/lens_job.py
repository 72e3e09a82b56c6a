"""What a worker does for one lens: opens its files, fits it, and writes its draws."""

import hashlib
import math
import time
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
from sbi_lens.cosmography.lens_files import LensFiles, picture_group
from sbi_lens.errors import InputError
from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.observation import Observation
from sbi_lens.imaging.fit.fitter import LensFitter
from sbi_lens.imaging.fit.lens_fit import LensFit
from sbi_lens.imaging.fit.mass_prior import USUAL
from sbi_lens.imaging.model.lenstronomy import as_keywords, to_lenstronomy
from sbi_lens.imaging.model.scene import turned
from sbi_lens.inference.posterior import PERCENTILES
from sbi_lens.inference.results import OK
from sbi_lens.io import dispersions
from sbi_lens.io.cutouts import open_lens
from sbi_lens.io.fits_files import split_extension
from sbi_lens.io.image_catalogue import FILES
from sbi_lens.runtime.blocks import Receipt
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.devices import torch_threads
from sbi_lens.runtime.random import Random

UNREADABLE = "unreadable"
_MODEL = 3  # raised when a change to the fit makes earlier lenses unlike new ones
PASSED_ON = ("z_lens", "z_source", "kappa_ext", "kappa_ext_err", *dispersions.LIMITS)
_LISTED = ("theta_e", "gamma", "e1", "e2", "gamma1", "gamma2", "center_x", "center_y")
_RENAMED = {"r_eff": "light_radius", "magnitude": "light_mag"}

Lens = Mapping[str, Any]


@dataclass(frozen=True)
class LensJob:
    settings: ImageConfig
    networks: ImageNetworks
    files: LensFiles
    device: torch.device
    flexible: bool

    def fingerprint(self, lens: Lens) -> str:
        """Changes when the lens's cells, its files or the model do, but not with its row."""
        stamps = [_stamp(path) for path in files_of(lens)]
        # A lens with no name goes by its row's number.
        name = "" if lens["name"] == str(lens["row"] + 1) else lens["name"]
        own = {key: value for key, value in lens.items() if key not in ("row", "name", "bands")}
        bands = [{k: v for k, v in row.items() if k != "name"} for row in lens["bands"]]
        parts = [_MODEL, self.flexible, name, own, bands, stamps, lens["store"] and lens["row"]]
        parts.append(self.networks.checksum)
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]

    def __call__(self, lens: Lens) -> Receipt:
        """Whatever goes wrong with a lens becomes its status, and stops no other."""
        settings, arrays, start = self.settings, Columns(), time.process_time()
        fitter = LensFitter(
            self.networks,
            settings.prior,
            settings.model,
            settings.sampling,
            self.flexible,
        )
        try:
            with torch_threads(1):
                seen = open_lens(lens, self.device)
                # Seeded by its pixels, a lens gives the same result in any row of any catalogue.
                stream = zlib.crc32(seen.bands[0].image.cpu().numpy().tobytes())
                fit = fitter(seen, Random(settings.seed, "lens", stream, self.device))
                receipt, arrays = _describe(fit, seen, lens)
        except InputError as error:
            receipt = {"status": f"{UNREADABLE}: {error}"}
        except Exception as error:
            receipt = {"status": f"failed: {type(error).__name__}: {error}"}
        self.files.write(lens["row"], arrays)
        values = {name: lens[name] for name in PASSED_ON} | receipt.get("values", {})
        values["seconds"] = round(time.process_time() - start, 2)
        receipt["values"] = {
            k: v for k, v in values.items() if isinstance(v, str) or math.isfinite(v)
        }
        receipt |= {"apertures": lens["apertures"]} if lens["apertures"] else {}
        return {"name": lens["name"], "input": self.fingerprint(lens)} | receipt


def files_of(lens: Lens) -> list[Path]:
    cells = (row[name] for row in lens["bands"] for name in FILES)
    return [Path(split_extension(cell)[0]) for cell in cells if cell]


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def _describe(fit: LensFit, seen: Observation, lens: Lens) -> tuple[Receipt, Columns]:
    arrays = {
        f"{picture_group(number)}.{name}": values
        for number, (_, pictures) in enumerate(fit.bands)
        for name, values in pictures.items()
    }
    receipt: Receipt = {"status": fit.status, "bands": [geometry(band) for band, _ in fit.bands]}
    if not fit.draws:
        return receipt, arrays
    lead, fitted = fit.bands[0][0], [band.origin.band for band, _ in fit.bands]
    receipt["unused_bands"] = [b.origin.band for b in seen.bands if b.origin.band not in fitted]
    best, draws = (turned(s, lead.origin.turn, lead.origin.mirrored) for s in (fit.best, fit.draws))
    values: dict[str, Any] = {
        "n_images": best["image_x"].shape[1],
        "quasar": int("image_mag" in best),
        "light": "sersic" if "host_mag" in best else "flexible",
    }
    values |= fit.diagnostics | ({"bands": " ".join(fitted)} if any(fitted) else {})
    found = listed({name: column[None] for name, column in draws.items()})
    receipt["values"] = values | {
        k: v.item() if fit.status == OK or not k.endswith("_err") else math.nan
        for k, v in found.items()
    }
    if fit.status == OK:  # the draws of a wrong model would only say how sure it is
        arrays |= {f"draw.{name}": column.float() for name, column in draws.items()}
    if fit.status == OK and "ddt_model" in draws:
        distance = Distance.of_lens(lens, draws)
        arrays["distance.log_likelihood"] = torch.from_numpy(distance.log_likelihood).float()
    if fit.prior:
        receipt["prior"] = fit.prior.model_dump(mode="json", include={*USUAL, "theta_e"})
    if all(column.isfinite().all() for column in best.values()):
        receipt["lenstronomy"] = to_lenstronomy(best, lead.origin, lead.file_zero_point)
        for part, gaussians in fit.gaussians.items():
            arrays |= {f"{part}.{k}": v.float() for k, v in as_keywords(gaussians, lead).items()}
    return receipt, arrays


def listed(draws: Columns) -> Columns:
    """The medians and errors of lenses.csv, from draws of the shape (lens, draw)."""

    def axis_ratio(prefix: str) -> torch.Tensor:
        size = torch.hypot(draws[f"{prefix}e1"], draws[f"{prefix}e2"])
        return (1 - size) / (1 + size)

    columns = {name: draws[_RENAMED.get(name, name)] for name in (*_LISTED, *_RENAMED)}
    columns |= {"q": axis_ratio(""), "light_q": axis_ratio("light_")}
    ranked = np.sort(torch.stack(list(columns.values())).cpu().numpy())
    places = np.array(PERCENTILES) / 100 * (ranked.shape[2] - 1)
    below, above = (
        torch.from_numpy(ranked[..., f(places).astype(int)]) for f in (np.floor, np.ceil)
    )
    lower, median, upper = below.lerp(above, below.new_tensor(places % 1)).unbind(2)
    errors = zip(list(columns)[:-1], (upper - lower) / 2, strict=False)
    return dict(zip(columns, median, strict=True)) | {f"{name}_err": x for name, x in errors}


def geometry(band: Cutout) -> dict[str, Any]:
    """How its pictures lie: on the sky, and along the pixels of the leading band."""
    origin, registration = band.origin, band.registration
    return {
        "band": origin.band,
        "pixel_scale": band.pixel_scale,
        "zero_point": band.file_zero_point,
        "gain": origin.gain,
        "centre": [band.centre.real, band.centre.imag],
        "middle": origin.middle,
        "turn": [origin.turn.real, origin.turn.imag],
        "mirrored": origin.mirrored,
        "shift": [registration.shift.real, registration.shift.imag],
    }
