"""Larger batches of mocks, for a GPU."""

from typing import cast

from sbi_lens.imaging.mocks.simulator import ImageSimulator
from sbi_lens.population.mocks import PopulationSimulator
from sbi_lens.population.surveys.simulator import SurveySimulator
from sbi_lens.runtime.simulator import Simulator


def in_batches_of[Some: Simulator](simulator: Some, least: int) -> Some:
    """A user's simulator keeps the batches that its config states."""
    if isinstance(simulator, ImageSimulator | PopulationSimulator | SurveySimulator):
        return cast(Some, simulator.model_copy(update={"least_batch": least}))
    return simulator
