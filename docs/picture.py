"""Draws the README's picture, from results of `fit images` on `park2021` and on `galaxies`.

python docs/picture.py QUASARS GALAXIES
"""

import sys
from pathlib import Path

import sbi_lens
from sbi_lens.cosmography.lens_files import LensFiles
from sbi_lens.report.lens_figures import lens_strip, lenses_figure

quasars, galaxies = map(sbi_lens.load_result, sys.argv[1:])
figure = lenses_figure(quasars.lenses, quasars.parameters["h0"], quasars.summary["true_h0"])
figure.set_size_inches(10.5, 4.8)
for column, (result, n_images) in enumerate([(quasars, 4), (quasars, 2), (galaxies, 4)]):
    row = result.lenses.query(f"n_images == {n_images}")["gamma_err"].idxmin()
    panel = figure.axes[0].inset_axes((0.34 * column, 1.03, 0.32, 0.42), xticks=[], yticks=[])
    panel.imshow(lens_strip(LensFiles(result.path).read(row, "picture")))
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
