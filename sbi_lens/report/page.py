"""The parts of a report, and the self-contained HTML page made of them."""

import base64
import io
from dataclasses import dataclass, field

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from PIL import Image

from sbi_lens.version import VERSION


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Picture:
    caption: str
    figure: Figure

    @property
    def data(self) -> str:
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png", dpi=100, pil_kwargs={"compress_level": 3})
        return base64.b64encode(buffer.getvalue()).decode()


@dataclass(frozen=True)
class Card:
    title: str
    text: str
    pixels: np.ndarray | None  # RGB
    flagged: bool

    @property
    def data(self) -> str:
        buffer = io.BytesIO()
        Image.fromarray(np.asarray(self.pixels)).save(buffer, "webp", quality=80, method=0)
        return base64.b64encode(buffer.getvalue()).decode()


@dataclass(frozen=True)
class Gallery:
    caption: str
    cards: list[Card]


Part = str | Table | Picture | Gallery


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[Part] = field(default_factory=list)


def render(
    title: str,
    answers: list[str],
    lead: list[str],
    warnings: list[str],
    sections: list[Section],
    credit: str,
) -> str:
    environment = Environment(
        loader=PackageLoader("sbi_lens.report"), autoescape=True, trim_blocks=True
    )
    return environment.get_template("report.html").render(
        title=title,
        answers=answers,
        lead=lead,
        warnings=warnings,
        sections=sections,
        credit=credit,
        version=VERSION,
    )
