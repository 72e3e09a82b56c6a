"""Chooses the fit that a config, its options and its lenses call for."""

from collections.abc import Set
from pathlib import Path

import torch

from sbi_lens.analyses.catalogues.config import Config, FitOptions, check_model
from sbi_lens.analyses.estimators import estimator_path, load_estimator
from sbi_lens.errors import InputError
from sbi_lens.inference.priors import Prior
from sbi_lens.population.fit import GridFitter
from sbi_lens.population.fitter import PopulationFitter
from sbi_lens.population.galaxies import Population
from sbi_lens.population.model import Lensing, beyond_the_grid
from sbi_lens.population.weighted.fitter import WeightedFitter


def population_fitter(
    settings: Config,
    options: FitOptions,
    lensing: Lensing,
    lenses_have: Set[str],
    estimator: str | Path | None,
    device: torch.device,
) -> PopulationFitter:
    """Refuses, before any work, a method that cannot fit this model."""
    population, neural = settings.population(options.ignore_selection), options.method == "neural"
    prior = _prior(settings, options, population, lenses_have)
    if not prior.free:
        raise InputError("The config fixes every parameter, which leaves nothing to fit.")
    if estimator is not None and not neural:
        raise InputError(
            "--estimator is only used with --method neural. Add that, or leave it out."
        )
    if lensing == "positions-unbounded" and (neural or population.selection):
        raise InputError(
            "Sources with no bound can be neither simulated nor selected: positions-unbounded "
            "needs --method exact, and a config with no selection."
        )
    model, network = population.model, None
    as_in_paper = model.mass == "gnfw" and model.halo_follows == "measured"
    as_in_paper &= not (lenses_have or population.selection)
    beyond = beyond_the_grid(model, prior.variables) if as_in_paper else []
    if neural:
        path = estimator_path(estimator, "catalogues" if as_in_paper else model.mass)
        network = load_estimator(path, "catalogues", device)
        as_in_paper &= "measuring" not in network.provenance["simulator"]
    parts = population, lensing, prior, settings.sampling, network
    if as_in_paper and network:
        from sbi_lens.population import neural as grid_network

        grid_network.check_estimator(network, model, prior.variables, lensing)
        return GridFitter(*parts)
    if as_in_paper and not beyond:
        return GridFitter(*parts)
    if errors := [key for key in beyond if key.endswith("_err")]:
        raise InputError(
            f"The exact likelihood cannot fit a model with {' and '.join(errors)}. Use --method "
            "neural, with an estimator trained on this config."
        )
    check_model(population, lenses_have)
    if network is None:
        return WeightedFitter(*parts)
    from sbi_lens.population.amortised.fitter import AmortisedFitter, check_estimator

    check_estimator(network, population, lenses_have)
    return AmortisedFitter(*parts)


def _prior(
    settings: Config, options: FitOptions, population: Population, lenses_have: Set[str]
) -> Prior:
    variables = {name: getattr(settings.prior, name) for name in population.parameters(lenses_have)}
    ends = population.mass.relations.values() if options.model == "base" else ()
    variables |= {f"{term}_{end}": 0.0 for term in ("beta", "xi") for end in ends}
    # In the order of the [prior] section, on which a seed's draws depend.
    return Prior({name: variables[name] for name, _ in settings.prior if name in variables})


def choose_lensing(settings: Config, options: FitOptions, with_images: Set[bool]) -> Lensing:
    """`with_images` holds True if any lens has two images, and False if any has not.

    Unless asked otherwise, no more is assumed about the sources than the config states.
    """
    selected = bool(settings.parent) and not options.ignore_selection
    known = selected or settings.model.min_magnification is not None
    if options.lensing == "positions" and not known:
        raise InputError(
            "--lensing positions needs the survey's selection. Give a --config that sets "
            "min_magnification under [model], or use --lensing half-separation, which assumes none."
        )
    if options.lensing:
        return options.lensing
    if True not in with_images:
        return "einstein-radius"
    return "positions" if selected or (known and False not in with_images) else "half-separation"
