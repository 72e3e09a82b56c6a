"""The true values of a mock survey, from either simulator."""

from sbi_lens.population.mocks import PopulationSimulator
from sbi_lens.population.model import HyperPrior, ModelName
from sbi_lens.population.surveys.simulator import SurveySimulator
from sbi_lens.population.truth import true_galaxies, true_hyper
from sbi_lens.runtime.columns import Columns

CatalogueSimulator = PopulationSimulator | SurveySimulator


def with_truth(simulator: CatalogueSimulator, truth: dict[str, float]) -> CatalogueSimulator:
    if isinstance(simulator, SurveySimulator):
        return simulator.model_copy(update={"hyper": simulator.hyper | truth})
    known = {name: value for name, value in truth.items() if name in HyperPrior.model_fields}
    hyper = simulator.hyper.model_copy(update=known)
    return simulator.model_copy(update={"hyper": hyper, "contraction": None})


def survey_truth(
    simulator: CatalogueSimulator, mocks: Columns, model: ModelName
) -> tuple[Columns, dict[str, float]]:
    """Each galaxy's true values, and the population's."""
    if isinstance(simulator, SurveySimulator):
        true = {k.removeprefix("true_"): v for k, v in mocks.items() if k.startswith("true_")}
        return true, simulator.truth
    galaxies = true_galaxies(simulator, mocks)
    return galaxies, true_hyper(simulator, galaxies, model)
