"""The base of every settings object."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Frozen and validated, with no unknown keys. Its JSON is an artefact's provenance."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
