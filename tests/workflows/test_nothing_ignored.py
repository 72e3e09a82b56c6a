"""Every column, unit and key of a config has its effect, is named as unused, or is refused."""

import gzip
import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from scipy.stats import lognorm, norm

import sbi_lens
from sbi_lens import InputError
from sbi_lens.io import catalogue, distance_tables, image_catalogue

LENS = {"name": "J1", "z_lens": 0.4, "z_source": 1.5}
POPULATION = LENS | {"theta_1": 1.2, "theta_2": -0.5, "theta_e": 0.9, "r_eff": 2.0}
POPULATION |= {"radial_mag_ratio": 0.9, "radial_mag_ratio_err": 0.05}
POPULATION |= {"log_mstar": 11.4, "log_mstar_err": 0.15, "sersic_index": 3.0}
POPULATION |= {"theta_e_err": 0.05, "z_lens_err": 0.01, "z_source_err": 0.1}
DISTANCE = LENS | {"ddt": 3000.0, "ddt_plus": 200.0, "ddt_minus": 150.0}
PUBLISHED = DISTANCE | {"kappa_ext": 0.1, "kappa_ext_plus": 0.05, "kappa_ext_minus": 0.03}
MODELLED = {"theta_e": 0.9, "gamma": 2.0, "gamma_err": 0.05, "r_eff": 2.0}
MODELLED |= {"sigma_v": 250.0, "sigma_v_err": 10.0, "sigma_v_seeing": 0.7}
MODELLED |= {"aperture_radius": 2.0, "aperture_inner_radius": 0.3}
POPULATION |= MODELLED
PUBLISHED |= MODELLED
CUTOUT = LENS | {name: f"{name}.fits" for name in image_catalogue.FILES}
CUTOUT |= {"band": "V", "source_type": "quasar", "noise_kind": "weight", "mask_marks": "bad"}
CUTOUT |= {"pixel_scale": 0.05, "zero_point": 26.0, "psf_supersampling": 2, "theta_e_guess": 1.0}
CUTOUT |= {f"{axis}_{k}": 0.3 * n - 0.4 for n, k in enumerate("abcd") for axis in "xy"}
CUTOUT |= {f"dt_{k}{end}": 5.0 for k in "bcd" for end in ("", "_err")}
CUTOUT |= {"kappa_ext": 0.1, "kappa_ext_err": 0.05, "sigma_v": 250.0, "sigma_v_err": 10.0}
CUTOUT |= {"sigma_v_seeing": 0.7, "aperture_width": 1.0, "aperture_length": 2.0}
KINDS = {
    "population": (POPULATION, catalogue.read_catalogue),
    "distance": (PUBLISHED, lambda *given: distance_tables.read_distances(*given)[0]),
    "cutout": (CUTOUT, image_catalogue.read_image_catalogue),
}
COLUMNS = [(kind, name) for kind, (row, _) in KINDS.items() for name in row if name != "name"]
NUMBERS = [(kind, name) for kind, name in COLUMNS if not isinstance(KINDS[kind][0][name], str)]
# Each half of kappa_ext has a default, and the others may be exact.
SINGLE = ("kappa_ext", "theta_e", "z_lens", "z_source")
PAIRS = [(k, n) for k, n in COLUMNS if f"{n}_err" in KINDS[k][0] and n not in SINGLE]


def read(kind, renamed=(), columns=None, **cells):
    row, reader = KINDS[kind]
    return reader(pd.DataFrame([row | cells]).rename(columns=dict(renamed)), columns)


def test_these_rows_have_every_column():
    # Each of the others takes the place of one that is there.
    others = {"kinematics", "sigma_v_covariance", "samples", "kappa_ext_samples", "kappa_ext_err"}
    others |= {"aperture_radius", "aperture_inner_radius", "aperture_width", "aperture_length"}
    others |= {"dt_a", "dt_a_err", "dt_covariance", "perturber_table"}
    others |= {f"dt_{label}_{end}" for label in "abcd" for end in ("plus", "minus")}
    assert set(catalogue.SCHEMA.columns) - set(POPULATION) <= others
    assert set(distance_tables.SCHEMA.columns) - set(PUBLISHED) <= others
    assert set(image_catalogue.SCHEMA.columns) - set(CUTOUT) <= others


@pytest.mark.parametrize("kind", KINDS)
def test_other_columns_are_named(kind):
    assert not read(kind).warnings
    extra = {"z_source_err": 0.1, "theta_e_err": 0.1} if kind != "population" else {"q": 0.8}
    extra |= {"psf_fwhm": 0.1, "image_id": 7, "ra": 1.0}
    (warning,) = read(kind, **extra, notes="x").warnings
    assert warning.endswith(f"{', '.join(extra)}, notes.")


@pytest.mark.parametrize(("kind", "name"), COLUMNS)
def test_a_misspelt_column_is_refused_with_its_remedy(kind, name):
    spellings = {
        name.replace("_", ""),
        name.replace("_err", "_error"),
    }
    spellings |= {name[0] + name} if len(name) > 3 else set()
    spellings |= {f"e_{name[:-4]}"} if name.endswith("_err") else set()
    for spelling in spellings - {name}:
        with pytest.raises(InputError, match=f"--column {name}={spelling}"):
            read(kind, {name: spelling})
        assert read(kind, {name: spelling}, {name: spelling}).table.equals(read(kind).table)


@pytest.mark.parametrize(("kind", "name"), PAIRS)
def test_half_of_a_pair_is_refused(kind, name):
    for half in (name, f"{name}_err"):
        with pytest.raises(InputError, match=half):
            read(kind, {half: "something"})


def test_another_name_is_refused_until_it_is_explained():
    with pytest.raises(InputError, match="--column kappa_ext=kext"):
        read("cutout", {"kappa_ext": "kext"})
    assert "kext" in read("cutout", {"kappa_ext": "kext"}, {"kappa_ext": ""}).warnings[0]
    assert "sigma_v, sigma_v_err" in read("cutout", (), {"sigma_v": ""}).warnings[0]


@pytest.mark.parametrize(
    ("kind", "name"),
    [("population", "theta_3"), ("distance", "mu_lambda")],
)
def test_a_column_that_would_change_the_answer_is_refused(kind, name):
    with pytest.raises(InputError, match=f"column {name}: "):
        read(kind, **{name: 0.2})


@pytest.mark.parametrize(("kind", "name"), NUMBERS)
def test_every_unit_is_converted_or_refused(kind, name):
    plain = read(kind).table[name][0]
    for unit in ("%", "log(Msun/h^2)", "arcmin", "kpc", "Gpc", "yr", "m/s", "Vega", "Mpc/h", "pix"):
        try:
            assert read(kind, {name: f"{name} [{unit}]"}).table[name][0] != plain
        except InputError as error:
            assert re.search(r"cannot be converted|neither an angle|outside|be less", str(error))


def test_a_remark_in_brackets_is_no_unit():
    names = {"log_mstar": "log_mstar (Chabrier)", "log_mstar_err": "log_mstar_err [dex]"}
    found = read("population", names | {"z_lens": "z_lens (spec)"})
    assert found.table.equals(read("population").table)
    assert len(found.warnings) == 2


@pytest.mark.parametrize("own", [{"dt_b": 0.0, "dt_b_err": 0.0}, {"dt_b": None, "dt_b_err": None}])
def test_delays_may_count_from_any_image(write_cutouts, tmp_path, own):
    (row,) = write_cutouts("park2021", 1, tmp_path).to_dict("records")
    row = {k: v for k, v in row.items() if not re.match("dt_[cd]", k)}
    turned = row | {"dt_a": -row["dt_b"], "dt_a_err": row["dt_b_err"]} | own
    config = sbi_lens.ImageConfig(sampling={"effective_draws": 50}, prior={"light": 0.0})
    fit = sbi_lens.fit_images(pd.DataFrame([row, turned]), out=tmp_path / "fit", config=config)
    assert fit.lenses["ddt"][1] == pytest.approx(fit.lenses["ddt"][0], rel=0.003)
    with pytest.raises(InputError, match="unclear which image"):
        read("cutout", dt_a=3.0, dt_a_err=1.0)


def test_a_delay_with_limits_has_the_moments_of_its_log_normal():
    limits = {"dt_b_err": None, "dt_b_plus": 3.0, "dt_b_minus": 2.0}
    found = read("cutout", **limits).table.loc[0, ["dt_b", "dt_b_err"]].tolist()
    expected = lognorm(np.log(1.5), loc=-1, scale=6)
    assert expected.ppf(norm.cdf([-1, 0, 1])) == pytest.approx([3, 5, 8])
    assert found == pytest.approx([expected.mean(), expected.std()], rel=1e-4)
    for wrong, message in (
        ({"dt_b_err": 1.0}, "also has limits"),
        ({"dt_b_minus": None}, "missing"),
    ):
        with pytest.raises(InputError, match=message):
            read("cutout", **limits | wrong)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["vizier", "ipac", "gzip", "masked"])
def test_tables_as_archives_deliver_them(tmp_path, kind, layout):
    row, reader = KINDS[kind]
    table, path = pd.DataFrame([row, row]).assign(name=["7", "2"]), tmp_path / "table.txt"
    if layout == "vizier":
        units = "\t".join("arcsec" if name == "r_eff" else " " for name in row)
        header, body = table.to_csv(sep="\t", index=False).split("\n", 1)
        rule = "\t".join("-----" for _ in row)
        path.write_text("#Column\tname\t(A9)\n" * 300 + f"\n{header}\n{units}\n{rule}\n{body}\n")
    elif layout == "ipac":
        Table.from_pandas(table).write(path, format="ascii.ipac")
    elif layout == "gzip":
        (path := tmp_path / "t.csv.gz").write_bytes(
            gzip.compress(table.to_csv(index=False).encode())
        )
    else:
        masked = Table.from_pandas(table)
        masked["name"] = MaskedColumn([7, 5], mask=[False, True])
        masked.write(path := tmp_path / "table.fits")
    found = reader(path, None)
    assert found.table.equals(reader(table, None).table)
    assert not found.warnings


def test_a_huge_table_is_refused_from_its_header(tmp_path):
    Table.from_pandas(pd.DataFrame([POPULATION])).write(path := tmp_path / "huge.fits")
    card = fits.Card("NAXIS2", 1).image[:30].encode()
    path.write_bytes(path.read_bytes().replace(card, card[:-8] + b"40000000"))
    with pytest.raises(InputError, match="more than 200,000 rows"):
        sbi_lens.info(path)


def test_a_name_repeats_in_any_letter_case():
    table = pd.DataFrame([DISTANCE] * 2).assign(name=["B1608+656", "b1608+656"])
    assert "names repeat: B1608+656 = b1608+656" in str(sbi_lens.info(table))


def changes_of(config):
    """Each key of each section that can be given another valid value, and the config with it."""
    values = config.model_dump()
    for section, keys in values.items():
        for key, value in keys.items() if isinstance(keys, dict) else ():
            number = value if isinstance(value, int | float) else 1.0
            others = [number + 1, number * 1.01, number + 0.01, 0.1, {"uniform": (60, 80)}]
            for other in (not value, *others) if isinstance(value, bool) else others:
                try:
                    yield (
                        f"{section}.{key}",
                        type(config)(**values | {section: keys | {key: other}}),
                    )
                    break
                except ValueError:
                    continue


@pytest.mark.parametrize("name", ["quickstart", "park2021"])
@pytest.mark.parametrize("purpose", ["survey", "training"])
def test_every_key_changes_the_mocks_or_is_named(name, purpose, monkeypatch, capsys):
    from sbi_lens.workflows import simulate

    monkeypatch.setattr(simulate, "fill_store", lambda simulator, n, *_, **__: (dict(simulator), n))
    config = sbi_lens.load_config(name)
    plain, changes = sbi_lens.simulate(config, out="x", purpose=purpose), dict(changes_of(config))
    assert len(changes) > 30
    for key, changed in changes.items():
        capsys.readouterr()
        if sbi_lens.simulate(changed, out="x", purpose=purpose) == plain:
            assert re.search(rf"{key}\b|\[{key.partition('.')[0]}\]", capsys.readouterr().err), key


def test_every_key_changes_h0_or_is_named_or_refused(tmp_path, monkeypatch, capsys):
    from sbi_lens.analyses.images import joint
    from sbi_lens.workflows import fit_h0

    monkeypatch.setattr(fit_h0, "publish", lambda result, *_: result)
    monkeypatch.setattr(joint, "fit_jointly", partial(joint.fit_jointly, draws=25))
    table, changes = pd.DataFrame([DISTANCE]), dict(changes_of(sbi_lens.ImageConfig()))
    plain, refused = sbi_lens.fit_h0(table, out=tmp_path).parameters, []
    for key, changed in changes.items():
        try:
            result = sbi_lens.fit_h0(table, out=tmp_path, config=changed)
        except InputError:
            refused.append(key)
            continue
        said = capsys.readouterr().err + " ".join(result.warnings)
        named = re.search(rf"{key}\b|\[{key.partition('.')[0]}\]", said)
        assert bool(named) == (result.parameters == plain), key
    assert refused == ["model.mu_lambda", "model.sigma_lambda"]


def test_options_that_have_no_use_are_named_or_refused(quick, tmp_path):
    store = sbi_lens.simulate(quick, 2, out=tmp_path / "mocks", purpose="survey").path
    assert "--config was not used" in str(sbi_lens.info(store, config=quick))
    with pytest.raises(InputError, match="--column is for tables"):
        sbi_lens.fit_population(store, out=tmp_path / "fit", columns={"z_lens": "z_source"})
    options = {"config": quick, "model": "base", "lensing": "einstein-radius", "workers": 0}
    warning = sbi_lens.fit_population(store, out=tmp_path / "fit", **options).warnings[-1]
    assert "not used: model.min_magnification, prior.beta_dm, prior.xi_dm" in warning


def test_a_normal_prior_on_the_matter_density(tmp_path):
    config = sbi_lens.ImageConfig(model={"omega_m": {"normal": (0.3, 0.02)}})
    result = sbi_lens.fit_h0(pd.DataFrame([DISTANCE]), out=tmp_path, config=config)
    assert result.posterior.sigma("omega_m") == pytest.approx(0.02, rel=0.05)


def test_one_mistyped_distance_does_not_move_h0(tmp_path):
    table = pd.DataFrame([DISTANCE] * 6).assign(name=[*"ABCDEF"], ddt=2300 + 60 * np.arange(6))
    clean = sbi_lens.fit_h0(table[1:], out=tmp_path / "clean")
    table.loc[0, "ddt"] = 5300
    found = sbi_lens.fit_h0(table, out=tmp_path / "typed")
    assert found.lenses["status"].str[:7].tolist() == ["outlier", *["ok"] * 5]
    assert found.parameters == clean.parameters
