"""The bias of the network's joint H0 on 2000 lenses of other populations. The true H0 is 70.

python benchmarks/network_bias.py FOLDER
"""

import math
import sys
from pathlib import Path

import sbi_lens
from sbi_lens.cosmography.hierarchy import SHARED_BY

CASES = {
    "steeper slopes": sbi_lens.load_config("park2021-shifted"),
    "steeper slopes, realistic": sbi_lens.load_config("park2021-shifted", realism={}, seed=3),
    "slopes as the prior, realistic": sbi_lens.load_config("park2021", realism={}, seed=4),
}

if __name__ == "__main__":
    SHARED_BY.update(dict.fromkeys(SHARED_BY, math.inf))  # leaves the statistical error alone
    folder, options = Path(sys.argv[1]), {"workers": 0, "overwrite": True}
    for name, config in CASES.items():
        store = sbi_lens.simulate(config, 2000, out=folder / "mocks.zarr", **options)
        fit = sbi_lens.fit_images(
            store.path, out=folder / "fit", config=config, method="neural", **options
        )
        h0, sigma = fit.parameters["h0"]["median"], fit.posterior.sigma("h0")
        share = (h0 - 70) / (sigma * math.sqrt(fit.summary["n_lenses_ok"]))
        print(f"{name}: {h0:.2f} ± {sigma:.2f}, off by {share:+.2f} of one lens's error")
