"""Draws the README's picture, from fits of `park2021` and of `benchmarks/realistic_arcs.py`.

python docs/picture.py QUASARS GALAXIES
"""

import sys
from pathlib import Path

import sbi_lens
from sbi_lens.report.lens_figures import lenses_figure
from sbi_lens.report.lens_picture import lens_picture

quasars, galaxies = map(sbi_lens.load_result, sys.argv[1:])
figure = lenses_figure(quasars.lenses, quasars.parameters["h0"], quasars.summary["true_h0"])
figure.set_size_inches(10.5, 5.6)
row = int(galaxies.lenses.query("n_images == 4")["arc_snr"].idxmax())
panel = figure.axes[0].inset_axes((0, 1.03, 1, 0.7), xticks=[], yticks=[], frameon=False)
panel.imshow(lens_picture(galaxies.pictures(row), 200))
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
