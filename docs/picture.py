"""Draws the README's picture, from fits of `park2021` and of `benchmarks/realistic_arcs.py`.

python docs/picture.py QUASARS GALAXIES
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

import sbi_lens
from sbi_lens.report.lens_figures import lenses_figure
from sbi_lens.report.lens_picture import lens_picture

quasars, galaxies = map(sbi_lens.load_result, sys.argv[1:])
figure = lenses_figure(quasars.lenses, quasars.parameters["h0"], quasars.summary["true_h0"])
figure.set_size_inches(10.15, 3.2)  # as wide as five panels
canvas = FigureCanvasAgg(figure)
canvas.draw()
row = int(galaxies.lenses.query("n_images == 4")["arc_snr"].idxmax())
parts = lens_picture(galaxies.pictures(row), 200), np.asarray(canvas.buffer_rgba())[..., :3]
Image.fromarray(np.vstack(parts)).save(Path(__file__).with_suffix(".png"))
