"""A whole experiment, stage by stage. Run again, it resumes."""

from importlib import import_module
from pathlib import Path

from sbi_lens.analyses.kinds import analysis_of
from sbi_lens.analyses.loading import ConfigLike, load_config
from sbi_lens.analyses.unused import stages
from sbi_lens.errors import InputError
from sbi_lens.io.run_layout import RUN_RECORD, names_for
from sbi_lens.io.schema import MAX_LENSES
from sbi_lens.runtime.devices import resolve_device
from sbi_lens.workflows.clusters import ClusterLike, choose_workers
from sbi_lens.workflows.experiments.folder import RunFolder, RunResult
from sbi_lens.workflows.outputs import claim_folder


def run(
    config: ConfigLike,
    *,
    out: str | Path | None = None,
    seed: int | None = None,
    workers: int | None = None,
    cluster: ClusterLike = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> RunResult:
    """Simulate a survey, train if the config has [training], run its fits, and write one report.

    `out` defaults to runs/NAME, after the config. A `cluster` takes the work that is spread,
    while training and population fits stay in this process, on `device`.
    """
    settings = load_config(config, seed)
    resolve_device(device)
    spread = choose_workers(workers, cluster, "cpu" if cluster else device)
    if analysis_of(settings).built_in and (n := settings.section("survey").n_lenses) > MAX_LENSES:
        raise InputError(f"survey.n_lenses is {n:,}, and a fit takes at most {MAX_LENSES:,}.")
    settings.simulator("survey")  # refuses an incomplete config before a folder is claimed
    name = Path(config).stem if isinstance(config, str | Path) else "experiment"
    path, values = Path(out) if out else Path("runs") / name, settings.model_dump(mode="json")
    names = names_for(values)
    with claim_folder(path, names, (config, cluster), overwrite, RUN_RECORD) as output, stages():
        folder = RunFolder(output, spread, device)
        folder.begin(values, overwrite)
        experiment = import_module(f"sbi_lens.workflows.experiments.{settings.kind}")
        return experiment.run_experiment(settings, folder)
