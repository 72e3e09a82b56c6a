"""Which of a config's keys a command leaves unused, so that it can name them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sbi_lens.analyses.loading import AnyConfig
from sbi_lens.cosmography.hyper import JointPrior
from sbi_lens.neural.training_settings import Architecture, Schedule
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.settings import Settings

NETWORK = tuple(f"training.{key}" for key in (*Architecture.model_fields, *Schedule.model_fields))
NETWORK += tuple(
    f"training.{key}" for key in ("observed", "density", "target", "given", "scored_surveys")
)
_FIT = ("model", "prior", "sampling")
_SELECTION = ("parent", "selection")
_OF_MOCKS = ("training", "code")
# What each command reads, for each kind of config: sections, or single keys.
READS: dict[str, dict[str, tuple[str, ...]]] = {
    "fit population": {"catalogues": (*_FIT, *_SELECTION)},
    "fit images": {"images": _FIT},
    "fit h0": {"images": (*(f"model.{key}" for key in JointPrior.model_fields), "prior.gamma")},
    "simulate --purpose survey": {
        "catalogues": ("model", "survey", "forecast", *_SELECTION),
        "images": ("prior", "instrument", "realism", "survey"),
        "custom": ("prior", *_OF_MOCKS),
    },
    "train": {
        "catalogues": ("model", "prior", "training", "selection"),
        "images": ("prior", "instrument", "realism", "survey", "training"),
        "custom": ("prior", *_OF_MOCKS),
    },
    "train --store": {
        "catalogues": NETWORK,
        "images": NETWORK,
        "custom": ("prior", "code", *NETWORK),
    },
    "calibrate": {
        "catalogues": (*_FIT, *_SELECTION, "survey", "calibration", "fits"),
        "images": (*_FIT, "instrument", "realism", "survey", "calibration", "fits"),
        "custom": ("prior", "code", "calibration", "sampling"),
    },
}
READS["simulate --purpose training"] = READS["train"]
_ALWAYS = ("kind", "title", "seed")
_in_a_run = ContextVar("in a run", default=False)


@contextmanager
def stages() -> Iterator[None]:
    """A run has a use for its whole config, though each of its stages takes a part."""
    token = _in_a_run.set(True)
    try:
        yield
    finally:
        _in_a_run.reset(token)


def given_keys(config: Settings) -> list[str]:
    """Those that are not at their defaults, as `section.key`."""
    keys = []
    for name in _changed(config):
        section = getattr(config, name)
        inner = _changed(section) if isinstance(section, Settings) else []
        keys += [f"{name}.{key}" for key in inner] or [name]
    return [key for key in keys if key not in _ALWAYS]


def name_unused(config: AnyConfig, command: str, idle: Iterable[str] = ()) -> list[str]:
    """Logs the sections that are for other commands, and returns a warning of any other keys.

    `idle` are keys that the command reads, but has no use for with this input or these options.
    """
    if _in_a_run.get():
        return []
    read = READS[command][config.kind]
    keys, idle = given_keys(config), set(idle)
    unused = [k for k in keys if k in idle or not {k, k.partition(".")[0]} & set(read)]
    known = {key.partition(".")[0] for key in read}
    sections = dict.fromkeys(key.partition(".")[0] for key in unused)
    if others := [f"[{section}]" for section in sections if section not in known]:
        log(f"Not used by {command}: the config's {', '.join(others)}")
    keys = [key for key in unused if key.partition(".")[0] in known]
    return [f"These keys of the config were not used: {', '.join(keys)}."] * bool(keys)


def idle_in_training(config: Settings) -> list[str]:
    """Keys of a survey's own, and those of the prior that [training.hyper] takes the place of."""
    hyper = getattr(getattr(config, "training", None), "hyper", ())
    return ["survey.truth", "survey.n_lenses", *(f"prior.{name}" for name in hyper)]


def _changed(settings: Settings) -> list[str]:
    fields = type(settings).model_fields
    defaults = {name: fields[name].get_default(call_default_factory=True) for name in fields}
    return [name for name, value in settings if _differs(value, defaults[name])]


def _differs(value: object, default: object) -> bool:
    """A section equals its default whichever of its keys were spelt out."""
    if isinstance(value, Settings) and type(value) is type(default):
        return value.model_dump() != default.model_dump()
    return value != default
