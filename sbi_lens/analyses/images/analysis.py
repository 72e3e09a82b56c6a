"""Images of lenses, as an `Analysis`."""

from functools import partial
from pathlib import Path
from typing import Any, cast

from sbi_lens.analyses.analysis import Analysis, Build, Network, TrialOptions
from sbi_lens.analyses.estimators import estimator_path, load_estimator
from sbi_lens.analyses.images.config import ImageConfig, ImageFitOptions
from sbi_lens.analyses.loading import validate
from sbi_lens.analyses.trial import Trial
from sbi_lens.imaging.mocks.simulator import ImageSimulator
from sbi_lens.io.mock_images import image_simulator
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.runtime.store import Store


class ImageAnalysis(Analysis[ImageConfig]):
    def simulator_of(self, store: Store) -> ImageSimulator:
        return image_simulator(store.attributes["simulator"])

    def network(
        self, simulator: ImageSimulator, architecture: Architecture, store: Store | None
    ) -> Network:
        from sbi_lens.imaging.network.estimator import PolarEstimator, training_examples

        build = partial(PolarEstimator, simulator.scenes, simulator.instrument, architecture)
        return Network(build, partial(training_examples, simulator))

    def started(self, build: Build, start: str | Path) -> tuple[Build, dict[str, Any]]:
        earlier = load_estimator(self._path(None if start == "built-in" else start), "images")
        return lambda examples: cast(Any, build(examples)).started(earlier), earlier.provenance

    def trial(self, options: TrialOptions) -> Trial:
        from sbi_lens.analyses.images.trial import ImageTrial

        config = self.config
        (options.mocks or config).simulator("survey")
        path = self._path(options.estimator)
        load_estimator(path, "images")
        fit = validate(ImageFitOptions, dict(config.fits[0]) | options.fit, "options")
        n = options.n_lenses or config.survey.n_lenses
        return ImageTrial(n, path, options.device, config, options.mocks, fit)

    def _path(self, given: str | Path | None) -> Path:
        return estimator_path(given, "images" if self.config.prior.quasar else "galaxies")
