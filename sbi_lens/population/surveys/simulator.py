"""The simulator of catalogues that are not the paper's."""

from typing import Literal, Self

import torch
from pydantic import ConfigDict, Field, model_validator
from torch import Tensor

from sbi_lens.inference.priors import Prior, Variable, bounds, draw
from sbi_lens.population.galaxies import Population
from sbi_lens.population.mocks import MIN_ERROR, MIN_Z_GAP, MIN_Z_LENS, Observing
from sbi_lens.population.model import Model
from sbi_lens.population.selection.draws import PairProposal, Typical
from sbi_lens.population.selection.parent import Parent
from sbi_lens.population.selection.settings import ParentSettings, SelectionSettings
from sbi_lens.population.surveys.observing import drawn_galaxies, found_galaxies, observed
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.settings import Settings, off_by_default

_POOL = 16  # pairs of a galaxy and a source that are tried for each lens
_TRUE = ("theta_e", "gamma", "sigma_v", "z_lens", "z_source", "source_limit", "ratio")


class Measuring(Settings):
    """What is measured beyond the paper's columns. A variable is that column's value for each lens;
    an error of 0 means none for a redshift or an Einstein radius, and otherwise no measurement."""

    images: bool = off_by_default(True)  # two positions and their ratio; or else `theta_e`
    theta_e_err: Variable = off_by_default()
    gamma_err: Variable = off_by_default()
    sigma_v_err: Variable = off_by_default()
    aperture_radius: Variable = off_by_default(0.75)
    sigma_v_seeing: Variable = off_by_default(0.7)
    z_lens_err: Variable = off_by_default()
    z_source_err: Variable = off_by_default()
    missing_z_source: float = off_by_default(ge=0, le=1)  # a share of the lenses
    sersic_index: Variable = off_by_default(4.0)

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        limits: dict[str, tuple[float, float]] = dict.fromkeys(
            ("theta_e_err", "gamma_err", "z_lens_err", "z_source_err"), (0, 2)
        )
        limits |= {"sigma_v_err": (0, 300), "aperture_radius": (0.02, 30), "sigma_v_seeing": (0, 5)}
        for name, (least, most) in (limits | {"sersic_index": (0.5, 16)}).items():
            low, high = bounds(getattr(self, name))
            if low < least or high > most:
                raise ValueError(f"{name} must stay between {least} and {most}")
        return self

    @property
    def lenses_have(self) -> set[str]:
        """As `what_lenses_have`."""
        found = {
            "sigma_v": self.sigma_v_err,
            "gamma": self.gamma_err,
            "theta_e_err": self.theta_e_err,
            "z_lens_err": self.z_lens_err,
            "unsure_sources": self.z_source_err or self.missing_z_source,
            "sersic_index": self.sersic_index != 4,
        }
        return {name for name, value in found.items() if value}


class SurveySimulator(Settings):
    """A survey has one population, and any selection. For training, each lens has a population of
    its own, no selection, and both an Einstein radius and images."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    purpose: Literal["survey", "training"]
    model: Model
    hyper: dict[str, Variable]
    observing: Observing
    measuring: Measuring
    selection: SelectionSettings | None = None
    parent: ParentSettings | None = None
    parent_crc32: int = off_by_default(0)  # of a table
    galaxies: Parent | None = Field(None, exclude=True)  # what `parent` describes
    least_batch: int = off_by_default(0, ge=0)

    @property
    def batch_size(self) -> int:
        return max(2**12 if self.galaxies else 2**14, self.least_batch)

    @property
    def population(self) -> Population:
        return Population(self.model, self.galaxies, self.selection)

    @property
    def truth(self) -> dict[str, float]:
        """Of a survey."""
        return {name: bounds(value)[0] for name, value in self.hyper.items()}

    @property
    def typical(self) -> Typical:
        return Typical.of(self._design(Random(0, "typical")))

    def __call__(self, random: Random) -> Columns:
        population, prior, n = self.population, Prior(self.hyper), self.batch_size
        like, hyper = self._design(random), prior.sample(random, 1 if self.galaxies else n)
        if self.galaxies:
            proposal = PairProposal.towards(population, self.typical, hyper, random)
            galaxies = found_galaxies(proposal, hyper, n, _POOL, random)
        else:
            z_source = draw(self.observing.z_source, random, n, above=like["z_lens"] + MIN_Z_GAP)
            galaxies = drawn_galaxies(population, hyper, like["z_lens"], z_source, random)
        lenses, true = observed(population, hyper, galaxies, like, random)
        truth = {k: true[k] for k in (*_TRUE, *population.mass.quantities) if k in true}
        truth["log_mstar_sps"] = true["log_msps"]
        return (
            self._catalogue(lenses)
            | {f"true_{name.removesuffix('_true')}": values for name, values in truth.items()}
            | {name: hyper[name] for name in prior.free}
        )

    def _design(self, random: Random) -> Columns:
        """Measurements whose values only say whether each lens has one."""
        n, observing, measuring = self.batch_size, self.observing, self.measuring

        def drawn(name: str, above: float | None = None) -> Tensor:
            section = measuring if name in Measuring.model_fields else observing
            return draw(getattr(section, name), random, n, above)

        def marks(has: Tensor | bool) -> Tensor:
            return torch.ones(n, device=random.device).where(torch.as_tensor(has), torch.nan)

        errors = ("gamma_err", "sigma_v_err", "z_lens_err", "z_source_err", "sersic_index")
        like = {name: drawn(name) for name in errors} | {
            "z_lens": drawn("z_lens", MIN_Z_LENS),
            "log_mstar_err": drawn("log_mstar_err", MIN_ERROR),
            "ratio_err": drawn("radial_mag_ratio_err", MIN_ERROR),
            "radius_err": drawn("theta_e_err"),
            "z_source": marks(random.uniform(n) >= measuring.missing_z_source),
        }
        like |= {name: marks(like[f"{name}_err"] > 0) for name in ("gamma", "sigma_v")}
        paired = measuring.images or self.purpose == "training"
        like |= dict.fromkeys(("outer", "inner", "ratio"), marks(paired))
        zeros = 0 * like["z_lens"]
        aperture = [2 * drawn("aperture_radius"), drawn("sigma_v_seeing"), zeros, zeros]
        like |= dict.fromkeys(("asymmetry", "gamma_link", "log_mstar"), zeros)
        return like | {"aperture": torch.stack(aperture, 1)}

    def _catalogue(self, lenses: Columns) -> Columns:
        measuring, have = self.measuring, self.measuring.lenses_have
        names = ["z_lens", "z_source", "log_mstar", "log_mstar_err", "r_eff"]
        names += [name for name in ("z_lens_err", "sersic_index") if name in have]
        names += ["z_source_err"] * bool(measuring.z_source_err)
        names += [k + end for k in ("gamma", "sigma_v") if k in have for end in ("", "_err")]
        found = {name: lenses[name] for name in names}
        if "sigma_v" in have:
            width, seeing = lenses["aperture"].T[:2]
            found |= {"aperture_radius": width / 2, "sigma_v_seeing": seeing.clone()}
        if measuring.images or self.purpose == "training":
            found |= {"theta_1": lenses["outer"], "theta_2": -lenses["inner"]}
            found |= {f"radial_mag_{k}": lenses[k] for k in ("ratio", "ratio_err")}
        if not measuring.images or self.purpose == "training":
            found["theta_e"] = lenses["radius"]
            found |= {"theta_e_err": lenses["radius_err"]} if "theta_e_err" in have else {}
        if measuring.missing_z_source:  # in a store, NaN would mean that the row had failed
            found["z_source"] = found["z_source"].nan_to_num(0.0)
        return found


def with_gaps(mocks: Columns) -> Columns:
    """A store's columns as a catalogue's. In a store, a source redshift of 0 is a missing one."""
    return mocks | {"z_source": mocks["z_source"].where(mocks["z_source"] != 0, torch.nan)}
