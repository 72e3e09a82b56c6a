"""Draws the tutorial's pictures, from the fits of benchmarks/selection.py and real_quasars.py.

python docs/pictures/draw.py GALAXIES POPULATION QUASARS
"""

import sys
from pathlib import Path

from PIL import Image

import sbi_lens
from sbi_lens.report.lens_picture import lens_picture
from sbi_lens.report.population_figures import parent_figure

here = Path(__file__).parent
galaxies, population, quasars = map(sbi_lens.load_result, sys.argv[1:])
for file, fit, name in (("galaxy", galaxies, "J0252+0039"), ("quasar", quasars, "RXJ1131-1231")):
    picture = lens_picture(fit.pictures(fit.lenses["name"].tolist().index(name)), 200)
    Image.fromarray(picture).save(here / f"{file}.jpg", quality=90)
histograms = population.summary["parent_and_lenses"]["histograms"]
parent_figure(histograms, None).savefig(here / "parent.png")
