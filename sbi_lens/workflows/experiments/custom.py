"""An experiment with anyone's simulator."""

from sbi_lens.analyses.custom.config import CustomConfig
from sbi_lens.analyses.estimators import load_estimator
from sbi_lens.report.page import Section, Table, render
from sbi_lens.workflows.experiments.folder import RunFolder, RunResult


def run_experiment(settings: CustomConfig, folder: RunFolder) -> RunResult:
    path = folder.trained(settings)
    assert path  # such a config always trains
    record = load_estimator(path).provenance
    lead = (
        f"{path.name} was trained on {record['n_lenses']:,} mocks, to a held-out loss of "
        f"{record['held_out_loss']:.3f}."
    )
    calibration = folder.calibrated(settings, path)
    unchecked = ["The network's posteriors are untested. Add [calibration]."] * (not calibration)
    prior = Table("", ["Parameter", "Prior"], [[k, str(v)] for k, v in settings.prior.items()])
    sections = [Section("Calibration", [*calibration]), Section("Parameters", [prior])]
    summary = {"n_lenses": record["n_lenses"], "held_out_loss": record["held_out_loss"]}
    folder.finish(
        render(settings.title, [lead], [], unchecked, sections, ""),
        summary | {"warnings": unchecked},
    )
    return RunResult(folder.path, {}, [lead, *calibration, *unchecked])
