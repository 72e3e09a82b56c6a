"""The base of every settings object."""

from typing import Any, cast

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """Frozen and validated, with no unknown keys. Its JSON is an artefact's provenance."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def off_by_default(default: float = 0.0, **limits: float) -> Any:
    """A field that only when set to another value is part of an artefact's provenance."""
    return Field(default, exclude_if=lambda value: value == default, **cast(Any, limits))
