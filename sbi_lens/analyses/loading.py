"""Reads a config, for catalogues or for images, and explains what is wrong with one."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sbi_lens.analyses.catalogues.config import Config
from sbi_lens.analyses.custom.config import CustomConfig
from sbi_lens.analyses.images.config import ImageConfig, ImageModel
from sbi_lens.errors import InputError
from sbi_lens.inference.priors import uniform
from sbi_lens.runtime.settings import Settings, explained

AnyConfig = Config | ImageConfig | CustomConfig
ConfigLike = AnyConfig | str | Path | None
_KINDS: dict[Any, Any] = {None: Config, "images": ImageConfig, "custom": CustomConfig}
_SERVES = {Config: "catalogues", ImageConfig: "images", CustomConfig: "your own simulator"}


def load_config(source: ConfigLike, seed: int | None = None, **changes: Any) -> AnyConfig:
    """A config from a TOML file or a built-in name; with None, the defaults for catalogues.

    `changes` replace its keys as in a file that extends it, as in `survey={"n_lenses": 50}`.
    """
    values = _read(source)
    kind = _stated_kind(source, values) or Config
    config = _seeded(kind, source, values, seed)
    if not changes:
        return config
    return validate(kind, _merged(config.model_dump(exclude_unset=True), changes), "changes")


def load_as[SomeConfig: (Config, ImageConfig, CustomConfig)](
    kind: type[SomeConfig], source: ConfigLike, seed: int | None = None
) -> SomeConfig:
    values = _read(source)
    if (stated := _stated_kind(source, values) or kind) is not kind:
        raise InputError(
            f"This is a config for {_SERVES[stated]}, and cannot be used for {_SERVES[kind]}."
        )
    return _seeded(kind, source, values, seed)


def is_custom(source: ConfigLike) -> bool:
    return _stated_kind(source, _read(source)) is CustomConfig


def _seeded[SomeConfig: (Config, ImageConfig, CustomConfig)](
    kind: type[SomeConfig], source: ConfigLike, values: dict[str, Any], seed: int | None
) -> SomeConfig:
    config = source if isinstance(source, kind) else validate(kind, values, source)
    if seed is not None:
        config = config.model_copy(
            update={"seed": validate(Config, {"seed": seed}, "options").seed}
        )
    return config


def load_image_config(
    config: ConfigLike, seed: int | None, omega_m: float | str | None
) -> ImageConfig:
    settings = load_as(ImageConfig, config, seed)
    if omega_m is None:
        return settings
    try:
        density = uniform(0.05, 0.5) if str(omega_m).lower() == "free" else float(omega_m)
    except ValueError:
        raise InputError(f"--omega-m {omega_m}: give a number, or the word free.") from None
    model = validate(ImageModel, dict(settings.model) | {"omega_m": density}, "--omega-m")
    return settings.model_copy(update={"model": model})


def _stated_kind(source: ConfigLike, values: dict[str, Any]) -> Any:
    if isinstance(source, Settings):
        return type(source)
    kind = values.get("kind", "custom" if "simulator" in values else None)
    if kind not in tuple(_KINDS):
        raise InputError(f'{source}: kind must be "images" or "custom", or left out.')
    return kind and _KINDS[kind]


def validate(kind: type[Settings], values: dict[str, Any], origin: object) -> Any:
    """Settings from values, or an error that names each wrong key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise explained(error, origin) from None


def _read(source: ConfigLike) -> dict[str, Any]:
    """A file's values, over those of the built-in config that it `extends`."""
    if not isinstance(source, str | Path):
        return {}
    values = read_toml(Path(source) if Path(source).is_file() else _built_in(source), source)
    instrument = values.get("instrument")
    if isinstance(instrument, dict) and isinstance(instrument.get("psf"), str):
        instrument["psf"] = str(Path(source).parent / instrument["psf"])
    realism = values.get("realism")
    if isinstance(realism, dict) and isinstance(given := realism.get("source_images"), str | list):
        listed = [given] if isinstance(given, str) else given
        realism["source_images"] = [str(Path(source).absolute().parent / str(f)) for f in listed]
    parent = values.get("parent")
    if isinstance(parent, dict) and isinstance(parent.get("table"), str):
        parent["table"] = str(Path(source).absolute().parent / parent["table"])
    simulator = values.get("simulator")
    if isinstance(simulator, dict) and ".py:" in str(simulator.get("function")):
        simulator["function"] = str(Path(source).absolute().parent / simulator["function"])
    while "extends" in values:
        name = values.pop("extends")
        values = _merged(read_toml(_built_in(name), name), values)
    return values


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    sections = [key for key in base if type(changes.get(key)) is type(base[key]) is dict]
    # A table of parent galaxies takes the place of the whole formula, and a named instrument too.
    whole = {"parent": "table", "instrument": "name"}
    sections = [key for key in sections if not changes[key].get(whole.get(key))]
    return base | changes | {key: base[key] | changes[key] for key in sections}


def _built_in(name: object) -> Any:
    built_in = {f.name.removesuffix(".toml"): f for f in (files("sbi_lens") / "configs").iterdir()}
    if str(name) not in built_in:
        raise InputError(
            f"{name} is neither a file nor a built-in config: {', '.join(sorted(built_in))}."
        )
    return built_in[str(name)]


def read_toml(file: Any, name: object) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML in UTF-8: {error}.") from None
