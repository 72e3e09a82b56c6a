"""A whole experiment, stage by stage. Run again, it resumes."""

from pathlib import Path

from sbi_lens.engine.devices import resolve_device
from sbi_lens.errors import InputError
from sbi_lens.workflows.config import ConfigLike, load_config
from sbi_lens.workflows.image_config import ImageConfig
from sbi_lens.workflows.run_folder import RunFolder, RunResult
from sbi_lens.workflows.schema import MAX_LENSES


def run(
    config: ConfigLike,
    *,
    out: str | Path | None = None,
    seed: int | None = None,
    workers: int | None = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> RunResult:
    """Simulate a survey, train if the config has [training], run its fits, and write one report.

    `out` defaults to runs/NAME, after the config.
    """
    settings = load_config(config, seed)
    resolve_device(device)
    if settings.survey.n_lenses > MAX_LENSES:
        raise InputError(f"survey.n_lenses is above {MAX_LENSES:,}, the most that a fit takes.")
    settings.simulator("survey")  # refuses an incomplete config before a folder is claimed
    name = Path(config).stem if isinstance(config, str | Path) else "experiment"
    folder = RunFolder(Path(out) if out else Path("runs") / name, workers, device)
    folder.claim(settings, overwrite)
    if isinstance(settings, ImageConfig):
        from sbi_lens.workflows.run_images import run_images

        return run_images(settings, folder)
    from sbi_lens.workflows.run_population import run_population

    return run_population(settings, folder)
