"""The picture by which a lens's model is judged. It is drawn directly, to take milliseconds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from sbi_lens.imaging.data.picture import BandPicture

PULL_LIMIT = 5.0
_GAP = 3
_OF_NETWORK = ("smooth light subtracted", "critical curves")
_BARS = (0.05, 0.1, 0.2, 0.5, 1, 2, 5)  # arcsec
_CURVE, _MASKED = (90, 230, 255), (70, 70, 78)


@dataclass(frozen=True)
class _View:
    """A square of the sky. Where that is known, north is up and east to the left."""

    middle: complex
    width: float
    east_left: bool
    side: int

    def places(self, positions: np.ndarray) -> np.ndarray:
        """As column + i row of the panel."""
        offsets = (positions - self.middle) * self.side / self.width
        return (-offsets if self.east_left else offsets.conj()) + (1 + 1j) * (self.side - 1) / 2

    def sample(
        self, pixels: np.ndarray, middle: complex, steps: tuple[complex, complex]
    ) -> np.ndarray:
        """The nearest pixels, and NaN beyond them."""
        along = (np.arange(self.side) - (self.side - 1) / 2) * self.width / self.side
        offsets = self.middle - middle + (-along if self.east_left else along) - 1j * along[:, None]
        column, row = (
            np.clip(np.rint((offsets / step).real + (n + 1) / 2), 0, n + 1).astype(int)
            for step, n in zip(steps, pixels.shape[::-1], strict=True)
        )
        return np.pad(pixels.astype(np.float32), 1, constant_values=np.nan)[row, column]


def lens_picture(bands: Sequence[BandPicture], side: int) -> np.ndarray:
    """A row for each band, as RGB: data, arcs, model, residuals and source."""
    lead = bands[0]
    view = _View(lead.middle, max(lead["data"].shape) * abs(lead.steps[0]), lead.on_sky, side)
    rows = [_panels(band, view) for band in bands]
    sheet = Image.new("RGB", (len(rows[0]) * (side + _GAP), len(rows) * (side + _GAP)), "white")
    for row, panels in enumerate(rows):
        for column, panel in enumerate(panels):
            sheet.paste(panel, (column * (side + _GAP), row * (side + _GAP)))
    return np.asarray(sheet)


def _panels(band: BandPicture, view: _View) -> list[Image.Image]:
    used = np.where(band.arrays.get("used", True), 1.0, np.nan)

    def shown(pixels: np.ndarray) -> np.ndarray:
        return view.sample(pixels, band.middle, band.steps)

    data = band["data"] - np.nanquantile(band["data"] * used, 0.05).clip(min=0)
    panels = [_panel(_bright(shown(data * used), data.max()), f"data {band.band}")]
    if band.geometry:
        _scale_bar(panels[0], view)
    if band.on_sky:
        _compass(panels[0])
    if "lens" in band.arrays and "model" not in band.arrays:
        left = (band["data"] - band["lens"]) * used
        peak = np.nanquantile(left, 0.997)
        panels += [_panel(_bright(shown(left), peak), name) for name in _OF_NETWORK]
        _draw(panels[-1], view, band.curves("critical"))
    elif "lens" in band.arrays:
        arcs = band["model"] - band["lens"]
        left = shown((band["data"] - band["lens"]) * used)
        panels.append(_panel(_bright(left, arcs.max()), "lens light subtracted"))
        panels.append(_panel(_bright(shown(arcs), arcs.max()), "model, critical curves"))
        _draw(panels[-1], view, band.curves("critical"))
    elif "model" in band.arrays:
        panels.append(_panel(_bright(shown(band["model"]), data.max()), "model"))
    if "pulls" in band.arrays:
        shares = shown(band["pulls"] * used) / (2 * PULL_LIMIT) + 0.5
        panels.append(_panel(_coloured(shares, "RdBu_r"), f"residuals, ±{PULL_LIMIT:g} sigma"))
    if "source" in band.arrays:
        source, steps = band["source"], band.source_steps
        view = _View(band.source_middle, len(source) * abs(steps[0]), view.east_left, view.side)
        softened = 30 * view.sample(source, band.source_middle, steps) / max(source.max(), 1e-30)
        panels.append(_panel(_bright(np.nan_to_num(softened), 30), "source, caustics"))
        _draw(panels[-1], view, band.curves("caustics"))
        _scale_bar(panels[-1], view)
    return panels


def _bright(pixels: np.ndarray, peak: float) -> np.ndarray:
    """`pixels` are in units of the noise."""
    top = max(float(np.arcsinh(peak / 3)), 1.3)
    return _coloured((np.arcsinh(pixels / 3) + 0.4) / (top + 0.4), "magma")


def _coloured(shares: np.ndarray, name: str) -> np.ndarray:
    return _palette(name)[np.nan_to_num(255 * shares.clip(0, 1), nan=256).astype(int)]


@cache
def _palette(name: str) -> np.ndarray:
    return np.vstack([colormaps[name](np.arange(256), bytes=True)[:, :3], _MASKED]).astype("u1")


@cache
def _label(text: str) -> Image.Image:
    font = ImageFont.load_default(12)
    label = Image.new("RGBA", (int(font.getlength(text)) + 6, 17), (0, 0, 0, 130))
    ImageDraw.Draw(label).text((3, 1), text, "white", font)
    return label


def _write(panel: Image.Image, text: str, place: tuple[int, int]) -> None:
    panel.paste(label := _label(text.strip()[:32]), place, label)


def _panel(colours: np.ndarray, title: str) -> Image.Image:
    panel = Image.fromarray(colours)
    _write(panel, title, (0, 0))
    return panel


def _draw(panel: Image.Image, view: _View, curves: list[np.ndarray]) -> None:
    for curve in curves:
        places = view.places(curve)
        ImageDraw.Draw(panel).line(list(zip(places.real, places.imag, strict=True)), _CURVE)


def _scale_bar(panel: Image.Image, view: _View) -> None:
    length = max((bar for bar in _BARS if bar < view.width / 3), default=_BARS[0])
    bottom = view.side - 6
    ImageDraw.Draw(panel).line((6, bottom, 6 + length / view.width * view.side, bottom), "white", 2)
    _write(panel, f'{length:g}"', (6, bottom - 20))


def _compass(panel: Image.Image) -> None:
    corner = panel.width - 12
    ImageDraw.Draw(panel).line((corner - 20, corner, corner, corner, corner, corner - 20), "white")
    _write(panel, "N", (corner - 7, corner - 38))
    _write(panel, "E", (corner - 34, corner - 9))
