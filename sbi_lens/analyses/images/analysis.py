"""Images of lenses, as an `Analysis`."""

from functools import partial

from sbi_lens.analyses.analysis import Analysis, Network, TrialOptions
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

    def trial(self, options: TrialOptions) -> Trial:
        from sbi_lens.analyses.images.trial import ImageTrial

        config = self.config
        (options.mocks or config).simulator("survey")
        path = estimator_path(options.estimator, "images" if config.prior.quasar else "galaxies")
        load_estimator(path, "images")
        fit = validate(ImageFitOptions, dict(config.fits[0]) | options.fit, "options")
        n = options.n_lenses or config.survey.n_lenses
        return ImageTrial(n, path, options.device, config, options.mocks, fit)
