"""One mock of anyone's simulator, and the network's posterior for it."""

import warnings
from dataclasses import dataclass

from sbi_lens.analyses.custom.config import CustomConfig
from sbi_lens.analyses.estimators import load_estimator
from sbi_lens.analyses.trial import DRAWS, Trial, one_draw, receipt
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.results import OK
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.runtime.blocks import Receipt
from sbi_lens.runtime.columns import to_device
from sbi_lens.runtime.random import Random


@dataclass(frozen=True)
class CustomTrial(Trial):
    settings: CustomConfig
    mocks: CustomConfig | None

    def _fit(self, index: int) -> Receipt:
        from sbi_lens.analyses.custom.population import fit_objects  # sbi takes seconds to import

        random = Random(self.settings.seed, "calibration", index)
        config = self.mocks or self.settings
        network = load_estimator(self.estimator_file, "custom", self.device)
        if network.target == "likelihood":
            truth = one_draw(Prior(config.prior), random)
            objects = config.simulator("survey").population(truth, self.n_lenses, random)
            quick = self.settings.model_copy(update={"sampling": Sampling(effective_draws=DRAWS)})
            fit = fit_objects(network, quick, to_device(objects, self.device), random)
            return receipt(
                truth, fit.posterior, {}, [OK if x <= 1 else "" for x in fit.novelty.tolist()]
            )
        mock = {k: v[0] for k, v in config.simulator("survey").one_success(random).items()}
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            posterior = network.posterior(mock, DRAWS, random.integer())
        drawn = {
            k.removeprefix("true_"): v.item() for k, v in mock.items() if k.startswith("true_")
        }
        return receipt(config.prior | drawn, posterior, {}, [])
