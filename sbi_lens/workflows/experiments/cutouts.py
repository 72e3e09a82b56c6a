"""The stage of a run that turns a mock catalogue into FITS files, and fits those."""

from pathlib import Path

import pandas as pd
from astropy.io import fits

from sbi_lens.analyses.catalogues.config import Config
from sbi_lens.analyses.catalogues.cutouts import cutout
from sbi_lens.imaging.data.psf import Psf
from sbi_lens.io.run_layout import CUTOUT, CUTOUTS, IMAGE_FITS
from sbi_lens.population.surveys.simulator import SurveySimulator, with_gaps
from sbi_lens.runtime.columns import Columns, take
from sbi_lens.runtime.devices import torch_threads
from sbi_lens.runtime.progress import log, progress_bar
from sbi_lens.runtime.random import Random
from sbi_lens.workflows.experiments.folder import RunFolder
from sbi_lens.workflows.fit_images import fit_images

# What the pixels are to tell, and the true values, stay out of the catalogue of cutouts.
_WITHHELD = ("theta_", "gamma", "radial_mag", "true_")


def fit_cutouts(
    settings: Config, simulator: SurveySimulator, mocks: Columns, folder: RunFolder
) -> Path:
    """Returns the folder of the image fits, which are made as a user's would be."""
    if not (folder.path / CUTOUTS).exists():
        _write(settings, simulator, mocks, folder)
    if not folder.has_result(IMAGE_FITS):
        log("Fitting the images")
        fit_images(
            folder.path / CUTOUTS, out=folder.path / IMAGE_FITS, seed=settings.seed, **folder.spread
        )
    return folder.path / IMAGE_FITS


def _write(settings: Config, simulator: SurveySimulator, mocks: Columns, folder: RunFolder) -> None:
    seen = settings.cutouts
    assert seen
    psf, n = Psf.from_pixels(seen.kernel(), seen.psf_supersampling), len(mocks["z_lens"])
    true = {k.removeprefix("true_"): v for k, v in mocks.items() if k.startswith("true_")}
    true |= {"log_mstar_true": true["log_mstar"], "r_eff": mocks["r_eff"]}
    true |= {
        k: 0 * mocks["r_eff"] + v for k, v in ({"sersic_index": 4.0} | simulator.truth).items()
    }
    true |= {k: mocks[k] for k in ("sersic_index",) if k in mocks}
    folder.output.reserve({CUTOUT: n})
    (folder.path / CUTOUT).parent.mkdir(exist_ok=True)
    with progress_bar("Drawing the lenses", n) as show, torch_threads(1):
        for row in range(n):
            random = Random(settings.seed, "cutout", row)
            parts = cutout(seen, psf, simulator.population, take(true, slice(row, row + 1)), random)
            planes = [fits.ImageHDU(pixels.numpy(), name=name) for name, pixels in parts.items()]
            file = fits.HDUList([fits.PrimaryHDU(), *planes])
            file.writeto(folder.path / CUTOUT.format(row), overwrite=True)
            show(row + 1)
    table = pd.DataFrame({"name": [str(row + 1) for row in range(n)]})
    table = table.assign(**{k: [f"{CUTOUT.format(row)}[{k}]" for row in range(n)] for k in parts})
    table = table.assign(
        **seen.model_dump(include={"pixel_scale", "zero_point", "psf_supersampling"})
    )
    given = {k: v.numpy() for k, v in with_gaps(mocks).items() if not k.startswith(_WITHHELD)}
    folder.output.write(CUTOUTS, table.assign(**given).to_csv(index=False, lineterminator="\n"))
