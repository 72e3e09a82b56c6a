"""Simulation-based inference for strong gravitational lenses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sbi_lens.version import VERSION

if TYPE_CHECKING:
    from sbi_lens.analyses.catalogues.config import Config
    from sbi_lens.analyses.custom.config import CustomConfig
    from sbi_lens.analyses.estimators import load_estimator
    from sbi_lens.analyses.images.config import ImageConfig
    from sbi_lens.analyses.loading import load_config
    from sbi_lens.errors import InputError
    from sbi_lens.io.results import load_result
    from sbi_lens.workflows.calibrate import calibrate
    from sbi_lens.workflows.clusters import job_script
    from sbi_lens.workflows.export import export
    from sbi_lens.workflows.fit_h0 import fit_h0
    from sbi_lens.workflows.fit_images import fit_images
    from sbi_lens.workflows.fit_population import fit_population
    from sbi_lens.workflows.info import info
    from sbi_lens.workflows.load_mocks import load_mocks
    from sbi_lens.workflows.run import run
    from sbi_lens.workflows.simulate import simulate
    from sbi_lens.workflows.train import train
    from sbi_lens.workflows.unblind import unblind

__version__ = VERSION
__all__ = [
    "Config",
    "CustomConfig",
    "ImageConfig",
    "InputError",
    "calibrate",
    "export",
    "fit_h0",
    "fit_images",
    "fit_population",
    "info",
    "job_script",
    "load_config",
    "load_estimator",
    "load_mocks",
    "load_result",
    "run",
    "simulate",
    "train",
    "unblind",
]

_HOMES = {
    "InputError": "errors",
    "Config": "analyses.catalogues.config",
    "ImageConfig": "analyses.images.config",
    "CustomConfig": "analyses.custom.config",
    "job_script": "workflows.clusters",
    "load_estimator": "analyses.estimators",
    "load_config": "analyses.loading",
    "load_result": "io.results",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command's --help does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"sbi_lens.{_HOMES.get(name, f'workflows.{name}')}"), name)
