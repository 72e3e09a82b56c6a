"""The base of every settings object."""

from typing import Any, cast

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """Frozen and validated, with no unknown keys. Its JSON is an artefact's provenance."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def off_by_default(**limits: float) -> Any:
    """A field that is 0 unless set, and only then part of an artefact's provenance."""
    return Field(0.0, exclude_if=lambda value: value == 0, **cast(Any, limits))
