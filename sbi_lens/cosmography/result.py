"""A finished fit of images or of distances, as users and reports see it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.lens_files import LensFiles
from sbi_lens.cosmography.network_files import NetworkFiles, constraints_in
from sbi_lens.errors import InputError
from sbi_lens.imaging.data.picture import BandPicture
from sbi_lens.imaging.model.scene import with_images
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.posterior import interval
from sbi_lens.inference.results import OK, FitResult
from sbi_lens.runtime.blocks import finished_blocks

_POWER_LAW = (
    "Every lens is assumed to be a power law: with no velocity dispersions, a mass sheet of its "
    "own would move H0 unseen."
)
_H0_LABELS = {"h0": "with the mass sheet free", "h0_power_law": "if every lens is a power law"}


@dataclass(frozen=True, repr=False)
class LensResult(FitResult):
    @property
    def from_images(self) -> bool:
        return self.summary["analysis"] == "images"

    def draws(self, lens: str | int) -> dict[str, np.ndarray]:
        """Equally weighted posterior draws of one lens, by its name or its row from 0."""
        row = self.row_of(lens)
        if self._files.has(row):
            drawn = self._files.read(row, "draw")
        elif self.lenses["status"][row] == OK:
            among, place = (found := self._network.find(row))[0].gaussians[found[1]]
            drawn = with_images(among.draws(place))
        else:
            drawn = {}
        if not drawn:
            raise InputError(f"Lens {lens} has no draws: {self.lenses['status'][row]}")
        return {name: values.numpy() for name, values in drawn.items()}

    def lenstronomy(self, lens: str | int) -> dict[str, Any]:
        """The best model of one lens, as lenstronomy's keyword arguments."""
        files, row = self._files, self.row_of(lens)
        model = (
            files.receipt(row).get("lenstronomy") if files.has(row) else self._network.model(row)
        )
        if not model:
            raise InputError(f"Lens {lens} has no model: {self.lenses['status'][row]}")
        if not files.has(row):
            return model
        for part, keywords in (("lens", "kwargs_lens_light"), ("source", "kwargs_source")):
            gaussians = pd.DataFrame({k: v.tolist() for k, v in files.read(row, part).items()})
            model["kwargs_params"][keywords] += gaussians.to_dict("records")
            model["kwargs_model"][f"{part}_light_model_list"] += ["GAUSSIAN_ELLIPSE"] * len(
                gaussians
            )
        return model

    def constraints(self) -> list[LensConstraints]:
        """What each lens of a fit of images says to a joint fit."""
        if not self.from_images:
            raise InputError(f"{self.path} was not written by sbi-lens fit images.")
        prior = ScenePrior(**self.summary["settings"]["prior"])
        return constraints_in(self.path, len(self.lenses), prior)

    def pictures(self, lens: str | int) -> list[BandPicture]:
        """Of lenses that only a network has seen, just those in the report have any."""
        if self._files.has(row := self.row_of(lens)):
            return self._files.pictures(row)
        block, place = self._network.find(row)
        return block.pictures(place)

    @property
    def pictured(self) -> list[int]:
        """The rows that may have pictures."""
        return sorted({*finished_blocks(self._files.folder), *self._network.pictured()})

    @cached_property
    def _files(self) -> LensFiles:
        return LensFiles(self.path)

    @cached_property
    def _network(self) -> NetworkFiles:
        return NetworkFiles(self.path)

    @property
    def answers(self) -> list[str]:
        """H0, both ways if there are dispersions; or without it, the mean slope."""
        lines, found = [], self.parameters
        for name, label in _H0_LABELS.items():
            ending = f", {label}" * self._has_dispersions
            if name in found:
                error = self.posterior.sigma(name) / found[name]["median"]
                lines.append(f"H0 = {interval(found[name])} km/s/Mpc ({error:.2%}){ending}")
            elif f"{name}_offset" in found:
                error = self.posterior.sigma(f"{name}_offset")
                lines.append(f"H0 is blinded, and known to {error:.2%}{ending}")
        if not lines and "mu_slope" in found:
            return [f"The mean slope is {interval(found['mu_slope'])}"]
        return lines

    @property
    def notes(self) -> list[str]:
        summary = self.summary
        lines = [
            f"{summary['n_lenses_ok']:,} of {summary['n_lenses']:,} lenses are ok, and "
            f"{summary['n_lenses_in_h0']:,} give a distance."
        ]
        if self._has_models and summary["n_lenses_in_h0"] and not self._has_dispersions:
            lines.append(_POWER_LAW)
        if metrics := summary.get("metrics"):
            lines.append(
                f"Against the true {summary['true_h0']:g}, per lens as a power law: mean bias "
                f"{metrics['accuracy']:+.1%}, mean error {metrics['precision']:.1%} "
                f"(median {metrics['median_precision']:.1%}), chi2 {metrics['goodness']:.2f}."
            )
        return lines

    def __str__(self) -> str:
        others = [f"{k} = {interval(v)}" for k, v in self.parameters.items() if k[:2] != "h0"]
        return "\n".join([*self.answers, *self.notes, *others, *self._closing_lines()])

    @property
    def _has_dispersions(self) -> bool:
        return bool(self.summary.get("n_lenses_with_dispersion"))

    @property
    def _has_models(self) -> bool:
        """A published distance rests on its authors' assumptions, not on ours."""
        return bool(self.lenses["n_images"].notna().any())

    def row_of(self, lens: str | int) -> int:
        rows = np.flatnonzero(
            (self.lenses["name"] if isinstance(lens, str) else self.lenses.index) == lens
        )
        if len(rows) != 1 or not self.from_images:
            raise InputError(f"{self.path} holds no single fitted image for lens {lens!r}.")
        return int(rows[0])
