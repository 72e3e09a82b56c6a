"""The sbi-lens command."""

import atexit
import errno
import gc
import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import sbi_lens
from sbi_lens.errors import InputError, Stopped
from sbi_lens.runtime.progress import heartbeat

app = typer.Typer(
    help="Simulation-based inference for strong gravitational lenses.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
fit = typer.Typer(help="Fit a model to data.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(fit, name="fit")

_CONFIG_HELP = "A TOML file, or a built-in name such as quickstart, sonnenfeld2021 or park2021."
ConfigArgument = Annotated[str, Argument(metavar="CONFIG", help=_CONFIG_HELP)]
ConfigOption = Annotated[str | None, Option("--config", help=_CONFIG_HELP)]
Seed = Annotated[int | None, Option(min=0, help="Random seed; by default the config's.")]
Workers = Annotated[
    int | None,
    Option(min=0, help="Dask workers for mocks, images and surveys, or 0 for none; else threads."),
]
ClusterFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Spread the work over the cluster that this describes."),
]
DryRun = Annotated[bool, Option("--dry-run", help="Print the cluster's job script, and stop.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]
ResultFolder = Annotated[Path, Option(help="Result folder to write.")]
EstimatorFile = Annotated[
    Path | None, Option(help="From sbi-lens train; by default the built-in one.")
]
OmegaM = Annotated[
    str | None,
    Option(metavar="NUMBER|free", help="Matter density: 0.3 by default; free for U(0.05, 0.5)."),
]
TrueH0 = Annotated[
    float | None, Option(min=1, help="For mocks: the H0 to score the lenses against.")
]
Blind = Annotated[bool, Option("--blind", help="Hide H0 and distances until sbi-lens unblind.")]
Renames = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="OURS=THEIRS",
        help="Your name for one of our columns, or empty for none. Repeatable.",
    ),
]


@app.command()
def run(
    config: ConfigArgument,
    out: Annotated[Path | None, Option(help="Folder to write; by default runs/CONFIG.")] = None,
    seed: Seed = None,
    workers: Workers = None,
    cluster: ClusterFile = None,
    dry_run: DryRun = False,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Run a whole experiment. Run it again to resume."""
    _stop_if_dry(dry_run, cluster)
    print(
        sbi_lens.run(
            config,
            out=out,
            seed=seed,
            cluster=cluster,
            workers=workers,
            device=device,
            overwrite=overwrite,
        )
    )


@app.command()
def simulate(
    config: ConfigArgument,
    out: Annotated[str, Option(help="Zarr store to write: a path, or an address such as s3://.")],
    n: Annotated[int | None, Option("-n", help="Number of mocks; by default the config's.")] = None,
    purpose: Annotated[
        Literal["survey", "training"] | None,
        Option(
            help="One population to fit, or many to train on: the default if the config has "
            "[training]."
        ),
    ] = None,
    seed: Seed = None,
    workers: Workers = None,
    cluster: ClusterFile = None,
    dry_run: DryRun = False,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Write mock lenses to a store. Run it again to finish, repair or extend one."""
    _stop_if_dry(dry_run, cluster)
    print(
        sbi_lens.simulate(
            config,
            n,
            out=out,
            purpose=purpose,
            seed=seed,
            cluster=cluster,
            workers=workers,
            device=device,
            overwrite=overwrite,
        )
    )


@app.command()
def train(
    config: ConfigArgument,
    out: Annotated[Path, Option(help="Estimator file to write.")],
    store: Annotated[
        str | None, Option(help="Store to learn from; by default, fresh mocks.")
    ] = None,
    start: Annotated[
        str | None, Option(help='A network for images to learn on from, or "built-in".')
    ] = None,
    seed: Seed = None,
    workers: Workers = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Train a network. Run it again to resume."""
    print(
        sbi_lens.train(
            config,
            store,
            out=out,
            start=start,
            seed=seed,
            workers=workers,
            device=device,
            overwrite=overwrite,
        )
    )


@fit.command()
def population(
    source: Annotated[
        str, Argument(metavar="INPUT", help="A catalogue, a store, or the folder of fit images.")
    ],
    out: ResultFolder,
    config: ConfigOption = None,
    method: Annotated[Literal["exact", "neural"], Option(help="The likelihood.")] = "exact",
    model: Annotated[
        Literal["extended", "base"], Option(help="Whether haloes follow stellar mass and size.")
    ] = "extended",
    lensing: Annotated[
        Literal["positions", "positions-unbounded", "einstein-radius", "half-separation"] | None,
        Option(help="What is fitted of the images; by default, what needs no unstated selection."),
    ] = None,
    ignore_magnification: Annotated[
        bool, Option("--ignore-magnification", help="Leave out magnification ratios and slopes.")
    ] = False,
    ignore_selection: Annotated[
        bool, Option("--ignore-selection", help="Describe the lenses, whatever the config selects.")
    ] = False,
    estimator: EstimatorFile = None,
    column: Renames = None,
    seed: Seed = None,
    workers: Workers = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Infer dark matter and stellar masses from a lens catalogue."""
    result = sbi_lens.fit_population(
        source,
        out=out,
        config=config,
        method=method,
        model=model,
        lensing=lensing,
        ignore_magnification=ignore_magnification,
        ignore_selection=ignore_selection,
        estimator=estimator,
        columns=_parse_renames(column),
        seed=seed,
        workers=workers,
        device=device,
        overwrite=overwrite,
    )
    print(result)


@fit.command()
def images(
    source: Annotated[str, Argument(metavar="INPUT", help="A catalogue of cutouts, or a store.")],
    out: ResultFolder,
    config: ConfigOption = None,
    method: Annotated[
        Literal["refined", "neural"], Option(help="A fit of the pixels, or the network alone.")
    ] = "refined",
    refine: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="After the network, fit this lens's pixels, or all 'flagged'."),
    ] = None,
    omega_m: OmegaM = None,
    true_h0: TrueH0 = None,
    blind: Blind = False,
    estimator: EstimatorFile = None,
    column: Renames = None,
    seed: Seed = None,
    workers: Workers = None,
    cluster: ClusterFile = None,
    dry_run: DryRun = False,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Model lenses from their cutouts; infer H0 and their population. Run it again to resume."""
    _stop_if_dry(dry_run, cluster)
    result = sbi_lens.fit_images(
        source,
        out=out,
        config=config,
        method=method,
        refine=refine or (),
        omega_m=omega_m,
        true_h0=true_h0,
        blind=blind,
        estimator=estimator,
        columns=_parse_renames(column),
        seed=seed,
        cluster=cluster,
        workers=workers,
        device=device,
        overwrite=overwrite,
    )
    print(result)


@fit.command()
def h0(
    sources: Annotated[
        list[Path],
        Argument(metavar="INPUT...", help="Folders from fit images, or tables of distances."),
    ],
    out: ResultFolder,
    config: ConfigOption = None,
    omega_m: OmegaM = None,
    true_h0: TrueH0 = None,
    blind: Blind = False,
    column: Renames = None,
    seed: Seed = None,
    overwrite: Overwrite = False,
) -> None:
    """Infer one H0, and the population, from fitted lenses and published distances."""
    result = sbi_lens.fit_h0(
        *sources,
        out=out,
        config=config,
        omega_m=omega_m,
        true_h0=true_h0,
        blind=blind,
        columns=_parse_renames(column),
        seed=seed,
        overwrite=overwrite,
    )
    print(result)


@app.command()
def export(
    result: Annotated[
        Path, Argument(help="A folder written by fit images; for hierarc, or a table.")
    ],
    format: Annotated[
        Literal["fits", "png", "coolest", "hierarc"],
        Option(
            help="fits: the lens's light, the arcs and the source. png: its picture. "
            "coolest: its model. hierarc: its likelihood."
        ),
    ],
    out: Annotated[Path, Option(help="Folder to write into.")],
    lens: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this lens. Repeatable.")
    ] = None,
    config: Annotated[str | None, Option(help="For hierarc: sets the kind of anisotropy.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write fitted lenses as files for other tools."""
    print(
        sbi_lens.export(
            result, format=format, out=out, lenses=lens, config=config, overwrite=overwrite
        )
    )


@app.command()
def unblind(folder: Annotated[Path, Argument(help="A result written with --blind.")]) -> None:
    """Show a blinded result's H0 and distances, for good."""
    print(sbi_lens.unblind(folder))


@app.command()
def calibrate(
    config: ConfigArgument,
    out: Annotated[Path, Option(help="Folder to write.")],
    surveys: Annotated[int | None, Option(help="Number of mock surveys; by default 100.")] = None,
    lenses: Annotated[int | None, Option(help="In each survey; by default the config's.")] = None,
    mocks: Annotated[
        str | None,
        Option(metavar="CONFIG", help="Simulate this config's survey instead, to measure a bias."),
    ] = None,
    method: Annotated[
        str | None, Option(help="As for fit; by default the config's first fit.")
    ] = None,
    model: Annotated[str | None, Option(help="As for fit population.")] = None,
    lensing: Annotated[str | None, Option(help="As for fit population.")] = None,
    ignore_magnification: Annotated[
        bool, Option("--ignore-magnification", help="As for fit population.")
    ] = False,
    estimator: EstimatorFile = None,
    seed: Seed = None,
    workers: Workers = None,
    cluster: ClusterFile = None,
    dry_run: DryRun = False,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Test coverage and bias over many mock surveys. Run it again to resume."""
    _stop_if_dry(dry_run, cluster)
    result = sbi_lens.calibrate(
        config,
        out=out,
        surveys=surveys,
        n_lenses=lenses,
        mocks=mocks,
        method=method,
        model=model,
        lensing=lensing,
        ignore_magnification=ignore_magnification or None,
        estimator=estimator,
        seed=seed,
        cluster=cluster,
        workers=workers,
        device=device,
        overwrite=overwrite,
    )
    print(result)


@app.command()
def info(
    path: Annotated[str, Argument(help="A catalogue, config, store, estimator, result or run.")],
    as_json: Annotated[
        bool, Option("--json", help="Print JSON: for a catalogue, its columns as read.")
    ] = False,
    column: Renames = None,
    config: ConfigOption = None,
) -> None:
    """Check a file or folder, and say what it holds."""
    found = sbi_lens.info(path, columns=_parse_renames(column), config=config)
    print(json.dumps(found.content) if as_json else found)


def _stop_if_dry(dry_run: bool, cluster: Path | None) -> None:
    if dry_run:
        print(sbi_lens.job_script(cluster))
        raise typer.Exit


def _parse_renames(pairs: list[str] | None) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in pairs or []:
        ours, equals, theirs = pair.partition("=")
        if not equals or ours in renames:
            raise InputError(f"--column {pair}: write OURS=THEIRS, once for each of our columns.")
        renames[ours] = theirs
    return renames


def _stop(*_: object) -> None:
    raise Stopped


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would list every object of its own that is left
        gc.freeze()


def main() -> None:
    # So that a time limit or a dropped connection cancels our jobs, and frees our lock.
    for number in (getattr(signal, name, None) for name in ("SIGTERM", "SIGHUP")):
        if number and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    # Torch brings a million objects. Walking them, while importing and at exit, takes a second.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)
    try:
        with heartbeat():
            app()
    except Stopped as stopped:
        print(f"Stopped. {stopped.message}".strip(), file=sys.stderr)
        raise
    except (InputError, OSError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        remedy = ". Make room, and run the same command again." * full
        print(f"Error: {error}{remedy}", file=sys.stderr)
        sys.exit(1)
