"""Exports, as the tools that they are for read them."""

import numpy as np
import pandas as pd
import peer_hierarc
import pytest
import torch
from astropy.io import fits
from coolest.api.composable_models import ComposableLightModel, ComposableMassModel
from coolest.template.json import JSONSerializer
from fits_cutouts import save_files
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from realistic_arcs import ZERO_POINT, Lens

import sbi_lens
from sbi_lens import InputError
from sbi_lens.cosmography.hierarchy import hierarchy_of

TURNED = 0.05 / 3600 * np.array([[-0.8, 0.6], [0.6, 0.8]])  # and mirrored


@pytest.fixture(scope="module")
def quasars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quasars")
    store = sbi_lens.simulate("mass-sheet", 2, out=folder / "mocks", seed=1).path
    return sbi_lens.fit_images(store, out=folder / "fit", config="mass-sheet")


@pytest.fixture(scope="module")
def galaxy(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("galaxy"), np.random.default_rng(3)
    row = save_files(folder, "A", **Lens.drawn(rng).observed(rng))
    cards = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 30.0, "CRVAL2": -20.0}
    cards |= {f"CD{i + 1}_{j + 1}": value for (i, j), value in np.ndenumerate(TURNED)}
    with fits.open(row["image"], "update") as file:
        file[0].header.update(cards)
    table = pd.DataFrame([row | {"name": "A", "zero_point": ZERO_POINT}])
    return sbi_lens.fit_images(table, out=folder / "fit")


@pytest.mark.parametrize("kind", ["quasars", "galaxy"])
def test_coolest_deflects_and_shines_as_the_model_does(kind, request, tmp_path):
    fit = request.getfixturevalue(kind)
    *_, file = sbi_lens.export(fit, format="coolest", out=tmp_path, lenses=[0]).files
    loaded = JSONSerializer(str(file.with_suffix(""))).load(verbose=False)
    names, values = (fit.lenstronomy(0)[key] for key in ("kwargs_model", "kwargs_params"))
    axes = np.array(loaded.meta["axes_east_and_north"]).T
    centre = np.array([[values["kwargs_lens"][0][f"center_{axis}"]] for axis in "xy"])
    points = np.random.default_rng(0).normal(size=(2, 50))
    on_sky = axes @ points + centre

    found = np.array(
        ComposableMassModel(loaded, tmp_path, entity_selection=[0, 1]).evaluate_deflection(*points)
    )
    for multipole in loaded.meta["multipoles"]:
        found += LensModel(["MULTIPOLE"]).alpha(*points, [multipole])
    expected = LensModel(names["lens_model_list"]).alpha(*on_sky, values["kwargs_lens"])
    np.testing.assert_allclose(axes @ found, expected, atol=1e-5)

    def shines(entity, at):
        model = ComposableLightModel(
            loaded,
            tmp_path,
            entity_selection=[entity],
            profile_selection=[0] if entity else "all",
        )
        return model.evaluate_surface_brightness(*at) / loaded.instrument.pixel_size**2

    for entity, part, keywords, scale in (
        (0, "lens", "lens_light", 1),
        (2, "source", "source", 0.15),
    ):
        light = LightModel(names[f"{part}_light_model_list"])
        expected = light.surface_brightness(
            *(scale * axes @ points + centre), values[f"kwargs_{keywords}"]
        )
        atol = (0.1 if entity else 0.002) * expected.max()
        np.testing.assert_allclose(shines(entity, scale * points), expected, atol=atol)

    grid = loaded.observation.pixels
    x, y = (
        np.linspace(*view, 2 * n + 1)[1::2]
        for view, n in (
            (grid.field_of_view_x, grid.num_pix_x),
            (grid.field_of_view_y, grid.num_pix_y),
        )
    )
    middle = np.hypot(x, y[:, None]) < 0.3
    light = fits.getdata(tmp_path / grid.fits_file.path) * middle
    assert abs(np.sum(light * (x + 1j * y[:, None])) / light.sum()) < 0.03


def test_hierarc_gives_fitted_lenses_the_same_likelihood(quasars, tmp_path):
    (file,) = sbi_lens.export(quasars, format="hierarc", out=tmp_path).files
    lenses, theirs = peer_hierarc.load(file, draws=600), []
    fixed = {"omega_m": 0.3, "w": -1.0, "mu_lambda": 0.9, "sigma_lambda": 0.03}
    fixed |= {"mu_anisotropy": 0.0, "sigma_anisotropy": 0.05}
    h0 = [70.0, 66.0, 74.0]
    for value in h0:
        np.random.seed(0)
        theirs.append(peer_hierarc.log_likelihood(lenses, fixed | {"h0": value}))
    hyper = {name: torch.full((3,), value) for name, value in fixed.items()}
    hierarchy = hierarchy_of(quasars.constraints(), "osipkov-merritt")
    ours = sum(hierarchy(hyper | {"h0": torch.tensor(h0)})).numpy()
    # hierArc takes a lens's distance and its predicted dispersion to be independent.
    np.testing.assert_allclose(ours - ours[0], np.subtract(theirs, theirs[0]), atol=0.35)


def test_a_blinded_fit_exports_no_distances(tmp_path):
    store = sbi_lens.simulate("park2021", 1, out=tmp_path / "mocks").path
    blind = sbi_lens.fit_images(store, out=tmp_path / "fit", blind=True)
    with pytest.raises(InputError, match="is blinded"):
        sbi_lens.export(blind, format="hierarc", out=tmp_path / "out")
