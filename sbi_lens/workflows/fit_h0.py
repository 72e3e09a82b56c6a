"""Fitted lenses and published distances to one H0."""

from collections.abc import Mapping
from pathlib import Path

from sbi_lens.analyses.images.joint import check_sheet, joint_result
from sbi_lens.analyses.loading import ConfigLike, load_image_config
from sbi_lens.cosmography.blinding import MARK, NOTICE, is_blinded
from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.hyper import JointPrior
from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import InputError
from sbi_lens.io.distance_tables import read_distances
from sbi_lens.io.results import load_as_result
from sbi_lens.io.schema import repeats
from sbi_lens.io.tables import TableLike
from sbi_lens.runtime.files import real
from sbi_lens.workflows.outputs import claim_folder
from sbi_lens.workflows.unblind import RESULT, publish, withdraw


def fit_h0(
    *sources: TableLike | LensResult,
    out: str | Path,
    config: ConfigLike = None,
    omega_m: float | str | None = None,
    true_h0: float | None = None,
    columns: Mapping[str, str] | None = None,
    blind: bool = False,
    seed: int | None = None,
    overwrite: bool = False,
) -> LensResult:
    """Combine results of `fit_images`, or their folders, and tables of distances.

    The result is blinded if asked, or if any input is.
    """
    settings, folder = load_image_config(config, seed, omega_m), Path(out)
    sources = tuple(s.path if isinstance(s, LensResult) else s for s in sources)
    paths = [real(source) for source in sources if isinstance(source, str | Path)]
    if not sources or len(set(paths)) < len(paths):
        raise InputError("Give at least one input, and none twice: its lenses would count twice.")
    lenses, known = list[LensConstraints](), list[int]()
    origins, warnings, truths = [], [], set()
    for source in sources:
        first, hidden = len(lenses), False
        if isinstance(source, str | Path) and Path(source).is_dir():
            fitted = load_as_result(LensResult, Path(source))
            lenses += fitted.constraints()
            hidden = is_blinded(fitted.path)
            origins.append(str(source))
            truths.add(fitted.summary["true_h0"])
        else:
            read, published = read_distances(source, columns)
            lenses += published
            origins.append(read.raw.origin)
            warnings += read.warnings
            truths.add(None)
        known += [] if hidden else range(first, len(lenses))
        blind |= hidden
    if columns and sum(path.is_dir() for path in paths) == len(sources):
        warnings.append("--column was not used: no input is a table.")
    record = {"input": origins, "columns": dict(columns or {}), "seed": settings.seed}
    record["model"] = settings.model.model_dump(mode="json", include=set(JointPrior.model_fields))
    summary = {
        "analysis": "h0",
        "true_h0": true_h0 or (truths.pop() if len(truths) == 1 else None),
        "settings": record,
        "warnings": list(dict.fromkeys(warnings + repeats([_identity(lens) for lens in lenses]))),
    }
    dispersions = any(lens.has_dispersion for lens in lenses)
    check_sheet(settings.model, dispersions, any(lens.distance for lens in lenses))
    with claim_folder(folder, RESULT, (*sources, config), overwrite) as output:
        if blind or is_blinded(folder):
            withdraw(output)
            output.write(MARK, NOTICE)
        # Each lens keeps the prior that it was fitted under, unless all are held to this one.
        held = "slope" not in settings.model.population and any(lens.prior for lens in lenses)
        result = joint_result(folder, lenses, settings, summary, idle=["prior.gamma"] * (not held))
        return publish(result, output, known)


def _identity(lens: LensConstraints) -> str:
    """Unnamed lenses go by their row's number, which those of another input share."""
    name, redshift = lens.values["name"], lens.values.get("z_lens")
    return f"{name} (z = {redshift:.5g})" if name.isdigit() and redshift else name
