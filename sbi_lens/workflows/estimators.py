"""Finds the estimators that come with the package."""

from pathlib import Path


def estimator_path(given: str | Path | None, built_in: str) -> Path:
    return Path(
        given or Path(__file__).parents[1] / "estimators" / f"{built_in}.safetensors"
    ).absolute()
