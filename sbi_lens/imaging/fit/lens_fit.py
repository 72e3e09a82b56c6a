"""What the fit of one lens gives."""

from dataclasses import dataclass, field

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.runtime.columns import Columns, to_device
from sbi_lens.runtime.devices import CPU


@dataclass(frozen=True)
class LensFit:
    """Scenes are along the pixels of the first band in `bands`."""

    status: str
    best: Columns = field(default_factory=dict)  # one row; a quasar's images in order of arrival
    draws: Columns = field(default_factory=dict)  # with `ddt_model` if there are delays
    bands: list[tuple[Cutout, Columns]] = field(default_factory=list)  # pixels used, and pictures
    diagnostics: dict[str, float] = field(default_factory=dict)
    # Flexible light, for `lens` and `source`: each Gaussian's flux, width, e1, e2, x and y.
    gaussians: dict[str, Columns] = field(default_factory=dict)
    prior: ScenePrior | None = None  # that the draws are under, where it is not the config's

    @classmethod
    def of_data(cls, status: str, cutout: Cutout) -> "LensFit":
        """With no model, and a picture of the pixels alone."""
        pictures = {"data": cutout.image / cutout.blank_noise, "used": cutout.good}
        return cls(status, bands=[(cutout, to_device(pictures, CPU))])
