"""One real lens by PyAutoLens, beside our fit, each on one core.

    python benchmarks/peer_real_lens.py CATALOGUE NAME AUTOLENS_PYTHON [SECONDS]

PyAutoLens needs Python 3.12, so it runs in an environment of its own. It gets the first and
cheapest step of its pipelines: Gaussians for both galaxies, an isothermal lens with shear, JAX and
Nautilus. That has no slope and no pixelised source, so its cost is a lower limit. If its search has
not ended after SECONDS, it is stopped, which lowers that limit further.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RADIUS, LIVE_POINTS, BATCH = 3.0, 150, 50


def autolens_fit(image, noise, psf, scale, seconds):
    import autofit as af
    import autolens as al
    import jax
    import numpy as np
    from nautilus import Sampler

    data = al.Imaging.from_fits(float(scale), image, noise, psf_path=psf)
    data = data.apply_mask(al.Mask2D.circular(data.shape_native, RADIUS, float(scale)))
    finer = al.util.over_sample.over_sample_size_via_radial_bins_from(
        grid=data.grid, sub_size_list=[4, 2, 1], radial_list=[0.1, 0.3], centre_list=[(0.0, 0.0)]
    )
    data = data.apply_over_sampling(over_sample_size_lp=finer)
    light = al.model_util.mge_model_from(RADIUS, 20, 2)
    source = al.model_util.mge_model_from(RADIUS, 20, 1, centre_prior_is_uniform=False)
    masses = {"mass": al.mp.Isothermal, "shear": al.mp.ExternalShear}
    galaxies = af.Collection(
        lens=af.Model(al.Galaxy, redshift=0.5, bulge=light, **masses),
        source=af.Model(al.Galaxy, redshift=1.0, bulge=source),
    )
    model, analysis = af.Collection(galaxies=galaxies), al.AnalysisImaging(data, use_jax=True)
    fitness = af.non_linear.fitness.Fitness(model, analysis, resample_figure_of_merit=-1e99)
    call = jax.jit(fitness.call)
    call(np.array(model.physical_values_from_prior_medians)).block_until_ready()  # compiles

    def likelihood(point):
        return float(call(np.array(point)))

    start = time.process_time()
    sampler = Sampler(
        model.vector_from_unit_vector,
        likelihood,
        model.prior_count,
        LIVE_POINTS,
        n_batch=BATCH,
        seed=1,
    )
    ended = sampler.run(timeout=float(seconds))
    found = {"seconds": time.process_time() - start, "calls": int(sampler.n_like)}
    best = model.instance_from_vector(
        list(sampler.posterior()[0][np.argmax(sampler.posterior()[2])])
    )
    print(
        json.dumps(
            found
            | {"ended": bool(ended), "theta_e": float(best.galaxies.lens.mass.einstein_radius)}
        )
    )


def main(catalogue, name, python, seconds=3600):
    import pandas as pd

    import sbi_lens

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    table = pd.read_csv(catalogue).query("name == @name")
    for part in ("image", "noise", "psf"):
        table[part] = [str(Path(catalogue).absolute().parent / file) for file in table[part]]
    with tempfile.TemporaryDirectory() as folder:
        ours = sbi_lens.fit_images(table, out=folder, workers=0).lenses.iloc[0]
        print(
            f"sbi_lens: {ours.seconds:.1f} s, {ours.status}, theta_e {ours.theta_e:.3f}", flush=True
        )
        files = [*table.iloc[0][["image", "noise", "psf", "pixel_scale"]], seconds]
        line = [python, Path(__file__).absolute(), "--autolens", *map(str, files)]
        output = subprocess.run(line, cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    theirs = json.loads(output.stdout.splitlines()[-1])
    print(
        f"PyAutoLens: {theirs['seconds']:.0f} s and {theirs['calls']:,} calls, "
        f"{'ended' if theirs['ended'] else 'stopped before its end'}, theta_e "
        f"{theirs['theta_e']:.3f}: {theirs['seconds'] / ours.seconds:.0f} times as long"
    )


if __name__ == "__main__":
    autolens_fit(*sys.argv[2:]) if sys.argv[1] == "--autolens" else main(*sys.argv[1:])
