"""Anyone's simulator, as an `Analysis`."""

from functools import partial
from pathlib import Path
from typing import Any

from sbi_lens.analyses.analysis import Analysis, Network, TrialOptions
from sbi_lens.analyses.custom.config import CustomConfig
from sbi_lens.analyses.custom.simulator import SUCCEEDED, FunctionSimulator
from sbi_lens.analyses.custom.trial import CustomTrial
from sbi_lens.analyses.estimators import load_estimator
from sbi_lens.errors import InputError
from sbi_lens.inference.priors import Prior
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.runtime.store import Store

_OBJECTS = 100  # in a survey, for a likelihood


class CustomAnalysis(Analysis[CustomConfig]):
    built_in = False

    def simulator_of(self, store: Store) -> FunctionSimulator:
        drawn_from = store.attributes["simulator"]["parameters"]
        if drawn_from != self.config.model_dump(mode="json")["prior"]:
            raise InputError(f"{store.path} was drawn from another [prior] than the config's.")
        return self.config.simulator("training")

    def network(
        self, simulator: FunctionSimulator, architecture: Architecture, store: Store | None
    ) -> Network:
        from sbi_lens.neural.likelihood_estimator import LikelihoodEstimator
        from sbi_lens.neural.posterior_estimator import PosteriorEstimator
        from sbi_lens.neural.simulator_estimator import training_examples

        training, prior = self.config.training, Prior(self.config.prior)
        columns = store.attributes["columns"] if store else simulator.example
        outputs = [name for name in columns if not name.startswith("true_") and name != SUCCEEDED]
        for key, names in {"observed": training.observed or (), "given": training.given}.items():
            if unknown := [name for name in names if name not in outputs]:
                raise InputError(
                    f"training.{key} names {unknown[0]}, but the simulator gives "
                    f"{', '.join(outputs)}."
                )
        observed = list(dict.fromkeys([*(training.observed or outputs), *training.given]))
        if set(observed) <= set(training.given):
            raise InputError("training.given names every output, which leaves nothing to learn.")
        kind: Any = PosteriorEstimator
        if training.target == "likelihood":
            kind = partial(LikelihoodEstimator, given=training.given)
        build = partial(kind, prior, architecture, training.density)
        return Network(build, partial(training_examples, prior, observed))

    def trial(self, options: TrialOptions) -> CustomTrial:
        if not options.estimator:
            raise InputError("Give the --estimator to test, from sbi-lens train with this config.")
        network = load_estimator(path := Path(options.estimator).absolute(), "custom")
        population = network.target == "likelihood"
        n = options.n_lenses or (_OBJECTS if population else 1)
        if options.fit not in ({}, {"method": "neural"}) or (n > 1 and not population):
            raise InputError(
                "With your own simulator a fit has no options, and a survey is one mock unless the "
                "network is a likelihood."
            )
        drawn = (options.mocks or self.config).prior
        if missing := [name for name in network.prior.free if name not in drawn]:
            raise InputError(f"The estimator infers {missing[0]}, which the mocks' [prior] lacks.")
        return CustomTrial(n, path, options.device, self.config, options.mocks)
