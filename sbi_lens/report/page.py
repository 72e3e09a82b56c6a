"""The parts of a report, and the self-contained HTML page made of them."""

import base64
import io
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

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
class Section:
    title: str
    parts: list[str | Table | Picture] = field(default_factory=list)


def render(title: str, lead: list[str], warnings: list[str], sections: list[Section]) -> str:
    environment = Environment(
        loader=PackageLoader("sbi_lens.report"), autoescape=True, trim_blocks=True
    )
    return environment.get_template("report.html").render(
        title=title, lead=lead, warnings=warnings, sections=sections, version=VERSION
    )
