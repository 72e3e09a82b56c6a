"""The names in the folders of a run and of a calibration."""

from typing import Any

from sbi_lens.runtime.formats import Kind
from sbi_lens.runtime.output import REPORT, SUMMARY, Names

RUN_RECORD = "run.json"
SURVEY, TRAINING, CALIBRATION = "survey.zarr/", "training.zarr/", "calibration/"
CATALOGUE, ESTIMATOR = "catalogue.csv", "estimator.safetensors"
CUTOUTS, CUTOUT, IMAGE_FITS = "cutouts.csv", "cutouts/{}.fits", "images/"
NETWORKS: dict[str, Kind] = {ESTIMATOR: "estimator", f"{ESTIMATOR}.checkpoint": "checkpoint"}
SURVEY_SETTINGS, SURVEYS = "surveys/settings.json", "surveys/{}.json"


def fit_name(options: dict[str, Any]) -> str:
    """From one entry of [[fits]]."""
    parts = [options.get(key) for key in ("method", "model", "lensing")]
    parts += ["no-magnification"] * bool(options.get("ignore_magnification"))
    parts += ["no-selection"] * bool(options.get("ignore_selection"))
    parts += [f"{options['exposure']:g}s"] if options.get("exposure") else []
    return "-".join(filter(None, parts))


def fit_folder(name: str) -> str:
    return f"fits/{name}/"


def survey_store(exposure: float | None = None) -> str:
    return f"depths/{exposure:g}s.zarr/" if exposure else SURVEY


def names_for(settings: dict[str, Any]) -> Names:
    """All that a run of this config writes."""
    names, fits = [RUN_RECORD, SUMMARY, REPORT], settings.get("fits", ())
    names += [fit_folder(fit_name(options)) for options in fits]
    names += [survey_store(options.get("exposure")) for options in fits]
    names += [CATALOGUE] * ("kind" not in settings)
    names += [TRAINING, *NETWORKS] * bool(settings.get("training"))
    names += [CALIBRATION] * bool(settings.get("calibration"))
    drawn = (
        {CUTOUTS: 1, CUTOUT: settings["survey"]["n_lenses"], IMAGE_FITS: 1}
        if "cutouts" in settings
        else {}
    )
    return dict.fromkeys(names, 1) | drawn
