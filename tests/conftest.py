import os
from pathlib import Path

import pandas as pd
import pytest
from fits_cutouts import save_cutouts
from hypothesis import settings

import sbi_lens
from sbi_lens.runtime.simulator import simulate_rows

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    """The folder of other people's lenses, which the project does not ship."""
    if not os.environ.get("SBI_LENS_REFERENCE_DATA"):
        pytest.skip("SBI_LENS_REFERENCE_DATA is not set")
    return Path(os.environ["SBI_LENS_REFERENCE_DATA"])


@pytest.fixture(scope="session")
def paper():
    return sbi_lens.load_config("sonnenfeld2021")


@pytest.fixture(scope="session")
def quick():
    """gNFW mocks with mixed redshifts, the paper's prior, and short chains."""
    return sbi_lens.load_config("quickstart", sampling={"effective_draws": 300})


@pytest.fixture(scope="session")
def survey(quick):
    """Gives the first n lenses of a mock survey, as columns."""
    return lambda n, seed=1: simulate_rows(quick.simulator("survey"), seed, 0, n)


@pytest.fixture(scope="session")
def park():
    return sbi_lens.load_config("park2021")


@pytest.fixture(scope="session")
def park_mocks(park):
    return simulate_rows(park.simulator("survey"), 2021, 0, 1000)


@pytest.fixture(scope="session")
def write_cutouts():
    """Gives the catalogue, with true values, of n mocks that it saves as FITS files."""

    def write(name, n, folder, seed=4):
        config = sbi_lens.load_config(name, instrument={"rendering": "accurate"})
        store = sbi_lens.simulate(config, n, out=folder / f"{name}.zarr", seed=seed)
        return pd.DataFrame(save_cutouts(store.path, folder, name))

    return write
