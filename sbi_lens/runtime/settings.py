"""The base of every settings object."""

import difflib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sbi_lens.errors import InputError


class Settings(BaseModel):
    """Frozen and validated, with no unknown keys. Its JSON is an artefact's provenance."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    if not TYPE_CHECKING:

        def __init__(self, /, **values):
            try:
                super().__init__(**values)
            except ValidationError as error:
                raise explained(error, type(self).__name__) from None

        __init__.__pydantic_base_init__ = True  # so that a section within another does not call it


def off_by_default(default: Any = 0.0, **limits: float) -> Any:
    """A field that only when set to another value is part of an artefact's provenance."""
    return Field(default, exclude_if=lambda value: value == default, **cast(Any, limits))


def explained(error: ValidationError, origin: object) -> InputError:
    """With a line for each wrong key."""
    # A list whose only entry is wrong is also called too short.
    causes = [each for each in error.errors() if each["type"] != "too_short"] or error.errors()
    return InputError("\n".join(f"{origin}: {_explain(each)}" for each in causes))


def _explain(error: Any) -> str:
    path = [str(part) for part in error["loc"] if not str(part).startswith("<")]
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        keys = set(_keys(Settings)) - {path[-1]}
        close = difflib.get_close_matches(path[-1].lower(), keys, n=1, cutoff=0.7)
        message = f"unknown key. Did you mean {close[0]}?" if close else "unknown key here"
    return f"{'.'.join(path)}: {message}" if path else message


def _keys(section: type[Settings]) -> Iterator[str]:
    yield from section.model_fields
    for other in section.__subclasses__():
        yield from _keys(other)
