"""A config for images: the priors of a fit, and the stages of an experiment."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sbi_lens.analyses.calibration_settings import Calibration
from sbi_lens.cosmography.hyper import JointPrior
from sbi_lens.errors import InputError
from sbi_lens.imaging.fit.settings import LensSampling, Method, Tolerances
from sbi_lens.imaging.mocks.instrument import Instrument
from sbi_lens.imaging.mocks.realism import Realism
from sbi_lens.imaging.mocks.simulator import ImageSimulator, Universe
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.io.mock_images import image_simulator
from sbi_lens.io.run_layout import fit_name
from sbi_lens.neural.training_settings import Architecture, Schedule
from sbi_lens.runtime.settings import Settings, off_by_default
from sbi_lens.runtime.simulator import MAX_MOCKS, Purpose

# The other defaults are priors for a fit: far too wide to draw mocks from.
_FIT_FOR_MOCKS = {"light", "quasar", "flux_scatter"}


class ImageModel(Tolerances, JointPrior):
    """The [model] section."""

    @property
    def knows_the_lenses(self) -> bool:
        return "slope" not in self.population and self.astrometry < Tolerances().astrometry


class ImageSurvey(Universe):
    n_lenses: int = Field(200, ge=1, le=MAX_MOCKS)
    truth: dict[str, Any] = Field(default_factory=dict)  # in place of these entries of the prior


class ImageTraining(Architecture, Schedule):
    n_lenses: int = Field(1_000_000, ge=1000, le=MAX_MOCKS)
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(256, ge=16)
    learning_rate: float = Field(0.003, gt=0)
    width: int = Field(256, ge=8, le=2048)
    components: int = Field(3, ge=1, le=64)


class ImageFitOptions(Settings):
    method: Method = "refined"
    exposure: float | None = Field(None, gt=0)  # the same lenses, seen for this many seconds

    @property
    def name(self) -> str:
        return fit_name(dict(self))


class ImageConfig(Settings):
    kind: Literal["images"] = "images"
    title: str = "H0 from lensed quasars"
    seed: int = Field(0, ge=0)
    model: ImageModel = ImageModel()
    prior: ScenePrior = ScenePrior()
    sampling: LensSampling = LensSampling()
    instrument: Instrument = Instrument()
    realism: Realism | None = off_by_default(None)
    survey: ImageSurvey = ImageSurvey()
    training: ImageTraining | None = None
    calibration: Calibration | None = Field(None, exclude_if=lambda value: value is None)
    fits: tuple[ImageFitOptions, ...] = Field((ImageFitOptions(),), min_length=1)

    @model_validator(mode="after")
    def _check_truth(self) -> Self:
        ScenePrior.model_validate(self.survey.truth)
        return self

    def section(self, purpose: Purpose) -> ImageSurvey | ImageTraining:
        return self.survey if purpose == "survey" else self.training or ImageTraining()

    def seen_as(self, options: ImageFitOptions) -> Self:
        """A fixed exposure takes no random numbers, so every depth shows the same lenses."""
        exposure = options.exposure or self.instrument.exposure
        return self.model_copy(
            update={"instrument": self.instrument.model_copy(update={"exposure": exposure})}
        )

    def simulator(self, purpose: Purpose) -> ImageSimulator:
        given = {name: getattr(self.prior, name) for name in self.prior.model_fields_set}
        given |= self.survey.truth if purpose == "survey" else {}
        unused = set() if self.prior.quasar else {"quasar_mag"}
        if missing := [
            key for key in ScenePrior.model_fields if key not in {*given, *unused, *_FIT_FOR_MOCKS}
        ]:
            raise InputError(
                f"Mocks need a distribution for {', '.join(missing)}. Give them under [prior], or "
                'start the config with extends = "park2021".'
            )
        if self.instrument.psf:
            from sbi_lens.io.fits_files import read_psf

            psf = read_psf(Path(self.instrument.psf)).pixels
        else:
            psf = self.instrument.computed_psf()
        parts: dict[str, Any] = {
            "purpose": purpose,
            "scenes": ScenePrior(**given),
            "universe": Universe(**{k: getattr(self.survey, k) for k in Universe.model_fields}),
            "instrument": self.instrument,
            "psf": psf.tolist(),
        }
        return image_simulator(parts | ({"realism": self.realism} if self.realism else {}))
