"""One mock of anyone's simulator, and the network's posterior for it."""

from dataclasses import dataclass

from sbi_lens.analyses.custom.config import CustomConfig
from sbi_lens.analyses.estimators import load_estimator
from sbi_lens.analyses.trial import DRAWS, Trial, receipt
from sbi_lens.runtime.blocks import Receipt
from sbi_lens.runtime.random import Random


@dataclass(frozen=True)
class CustomTrial(Trial):
    settings: CustomConfig
    mocks: CustomConfig | None

    def _fit(self, index: int) -> Receipt:
        random = Random(self.settings.seed, "calibration", index)
        config = self.mocks or self.settings
        mock = {k: v[0] for k, v in config.simulator("survey").one_success(random).items()}
        network = load_estimator(self.estimator_file, "custom", self.device)
        posterior = network.posterior(
            {k: v.numpy() for k, v in mock.items()}, DRAWS, random.integer()
        )
        drawn = {
            k.removeprefix("true_"): v.item() for k, v in mock.items() if k.startswith("true_")
        }
        return receipt(config.prior | drawn, posterior, {}, [])
