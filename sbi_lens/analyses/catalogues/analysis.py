"""Catalogues of lenses, as an `Analysis`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from sbi_lens.analyses.analysis import Analysis, LastStage, Network, TrialOptions
from sbi_lens.analyses.catalogues.config import Config, FitOptions
from sbi_lens.analyses.loading import validate
from sbi_lens.analyses.trial import Trial
from sbi_lens.errors import InputError
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.population.mocks import PopulationSimulator
from sbi_lens.population.model import beyond_the_grid
from sbi_lens.population.surveys.simulator import SurveySimulator
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.store import Store

AnySimulator = PopulationSimulator | SurveySimulator


class CatalogueAnalysis(Analysis[Config]):
    def simulator_of(self, store: Store) -> AnySimulator:
        if (record := store.attributes["simulator"])["purpose"] != "training":
            raise InputError(
                f"{store.path} holds one population, from which a network cannot learn how lenses "
                "depend on it. Make a store with sbi-lens simulate CONFIG --purpose training."
            )
        return SurveySimulator(**record) if "measuring" in record else PopulationSimulator(**record)

    def network(
        self, simulator: AnySimulator, architecture: Architecture, store: Store | None
    ) -> Network:
        from sbi_lens.neural.column_estimator import ColumnEstimator
        from sbi_lens.population import features
        from sbi_lens.population.amortised import features as any_lens
        from sbi_lens.population.amortised.training import training_examples

        if isinstance(simulator, SurveySimulator):
            contexts, prepare = (
                any_lens.contexts(simulator.population),
                partial(training_examples, simulator),
            )
        else:
            contexts, prepare = (
                features.contexts_for(simulator),
                partial(features.training_examples, simulator),
            )
        return Network(partial(ColumnEstimator, contexts, architecture), prepare)

    def last_stage(self, simulator: AnySimulator) -> LastStage | None:
        if not (count := self.config.training and self.config.training.scored_surveys):
            return None
        if isinstance(simulator, SurveySimulator) or beyond_the_grid(
            simulator.model, simulator.hyper
        ):
            raise InputError(
                "training.scored_surveys is only for the paper's model and its kind of lens. "
                "Set it to 0."
            )
        from sbi_lens.population.score_training import trained_on_scores

        return partial(trained_on_scores, simulator, count, self.config.seed)

    def trial(self, options: TrialOptions) -> Trial:
        from sbi_lens.analyses.catalogues.trial import PopulationTrial

        config, estimator = self.config, options.estimator
        fit = validate(FitOptions, dict(config.fits[0]) | options.fit, "options")
        (options.mocks or config).simulator("survey")
        n, own = (
            options.n_lenses or config.survey.n_lenses,
            Path(estimator).absolute() if estimator else None,
        )
        trial = PopulationTrial(n, own, options.device, config, options.mocks, fit)
        replace(trial, device=CPU).fitter()
        return trial

    @property
    def first_fit_has_network(self) -> bool:
        return self.config.fits[0].method == "neural"
