import io
import re

import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.cosmology import FlatLambdaCDM
from astropy.table import QTable, Table

from sbi_lens import InputError, info
from sbi_lens.io import schema
from sbi_lens.io.catalogue import read_catalogue

CLEAN = """\
name,z_lens,z_source,theta_1,theta_2,radial_mag_ratio,radial_mag_ratio_err,log_mstar,log_mstar_err,r_eff
007,0.4,1.5,1.2,-0.5,0.9,0.05,11.4,0.15,2.0
NA,0.3,2.0,1.5,0.7,nan,nan,11.2,0.1,1.1
"""
EXPECTED = pd.read_csv(
    io.StringIO(CLEAN), dtype={"name": str}, keep_default_na=False, na_values="nan"
)
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "lenses.csv"
        path.write_text(text, encoding="utf-8", newline="")
        return read_catalogue(path, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace("nan", ""),
        CLEAN.replace(",", " , "),
        "# z_lens is the redshift\n# " + CLEAN.replace(",", "   "),
        f'My "best lenses, 2027\n\n{HEADER.upper()}\n,,,\n\n{BODY}\n\n',
        CLEAN.replace("-0.5", "\N{MINUS SIGN}0.5").replace("nan", "N/A"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("r_eff", "R eff (arcsec)"),
    ],
)
def test_text_as_people_save_it(read, text):
    found = read(text)
    pd.testing.assert_frame_equal(found.table, EXPECTED)
    assert not found.warnings


@pytest.mark.parametrize("suffix", ["ecsv", "fits", "vot", None])
def test_stated_units_are_honoured(tmp_path, suffix):
    table = QTable.from_pandas(EXPECTED)
    distance = FlatLambdaCDM(H0=70, Om0=0.3).angular_diameter_distance(np.array(table["z_lens"]))
    table["r_eff"] = (table["r_eff"] * units.arcsec.to("rad") * distance).to("kpc")
    table["theta_1"] = table["theta_1"] * 1000 * units.mas
    table["log_mstar"] = 10 ** table["log_mstar"] * units.Msun
    source = tmp_path / f"lenses.{suffix}" if suffix else table
    if suffix:
        table.write(source, format={"vot": "votable"}.get(suffix))
    pd.testing.assert_frame_equal(read_catalogue(source).table, EXPECTED, rtol=1e-6)


@pytest.mark.parametrize("unit", ["solMass", "dex(solMass)", "dex"])
def test_a_logarithm_with_the_unit_of_the_mass_is_left_alone(unit):
    table = Table.from_pandas(EXPECTED)
    table["log_mstar"].unit = unit
    pd.testing.assert_frame_equal(read_catalogue(table).table, EXPECTED)


def test_tables_in_memory():
    for source in EXPECTED.set_index(pd.Index([5, 9])), EXPECTED.to_dict("list"):
        pd.testing.assert_frame_equal(read_catalogue(source).table, EXPECTED)
    assert info(EXPECTED).content["radial_mag_ratio"] == [0.9, None]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.3,2.0", "0.3,0.2", r"row 2 \(NA, line 3\), column z_source: .*not behind"),
        ("1.5,0.7", "0.7,1.5", "row 2 .* column theta_2: .*inner image is outside"),
        ("11.2,0.1", "11.2,-0.1", "row 2 .* column log_mstar_err: .*positive"),
        ("0.9,0.05", "0.9,0", "row 1 .* column radial_mag_ratio_err: .*positive"),
        ("0.9,0.05", "0.9,", "row 1 .* column radial_mag_ratio_err: .*missing"),
        ("0.9,0.05", "-99,0.05", "row 1 .* column radial_mag_ratio: .*empty if unknown"),
        ("0.15,2.0", "0.15,", "row 1 .* column r_eff: .*missing"),
        ("1.2,-0.5", "1.2,", "row 1 .* column theta_2: .*missing"),
        ("1.2,-0.5", ",", "row 1 .* column theta_1: .*missing"),
        ("11.4", "2.5e11", "row 1 .* column log_mstar: .*log10"),
        ("11.4", "11.4?", r"row 1 .* column log_mstar: '11.4\?' is not a number"),
        ("11.4", "inf", "row 1 .* column log_mstar: inf is outside"),
        ("007", "J1,2", "line 2: 11 values under a header of 10"),
        ("007", '"J1', "cannot be read as a table"),
        ("z_lens", "zlens", "no column z_lens.*--column z_lens=zlens"),
        ("name", "Z_LENS", "could each be z_lens"),
        ("r_eff", "r_eff [km/s]", "neither an angle nor a length"),
        (BODY, "", "no rows"),
        (CLEAN, "", "is empty"),
    ],
)
def test_bad_input_is_named(read, old, new, message):
    with pytest.raises(InputError, match=f"lenses.csv.*{message}"):
        read(CLEAN.replace(old, new))


def test_columns_can_be_renamed_and_swapped(read):
    swapped = CLEAN.replace("z_lens,z_source", "z_source,z_lens")
    found = read(swapped, columns={"z_lens": "z_source", "z_source": "z_lens"})
    pd.testing.assert_frame_equal(found.table, EXPECTED)
    with pytest.raises(InputError, match="OURS=THEIRS"):
        read(CLEAN, columns={"zd": "z_lens"})


def test_suggestions_are_right_and_a_unit_in_a_name_is_honoured(read):
    text = "zd zs Reff_mas theta_Ein lMstar_err lMstar_Chab\n0.2 0.9 2300 1.0 0.1 11.3\n"
    with pytest.raises(InputError) as error:
        read(text)
    found = read(text, columns=dict(re.findall(r"--column (\w+)=(\w+)", str(error.value))))
    expected = {"z_lens": 0.2, "z_source": 0.9, "r_eff": 2.3, "theta_e": 1.0}
    expected |= {"log_mstar": 11.3, "log_mstar_err": 0.1}
    assert found.table.drop(columns="name").iloc[0].to_dict() == pytest.approx(expected)


def test_nothing_is_passed_over_in_silence(read):
    assert "comments: 2" in read(CLEAN.replace("007", "#7")).warnings[0]
    assert "names repeat: NA" in read(CLEAN.replace("007", "NA")).warnings[0]


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(schema, "MAX_LENSES", 1)
    with pytest.raises(InputError, match="more than 1 rows"):
        read(CLEAN)


@pytest.mark.parametrize("name", ["datafile1.txt", "table.mrt", "lenses.fits.gz"])
def test_a_journals_table_and_a_compressed_one(tmp_path, name):
    table = Table.from_pandas(EXPECTED.assign(name=["J007", "J008"]))
    table["r_eff"] = (table["r_eff"] * units.arcsec).to("mas")
    table.write(tmp_path / name, format="fits" if "fits" in name else "ascii.mrt")
    found = read_catalogue(tmp_path / name).table
    pd.testing.assert_frame_equal(found.drop(columns="name"), EXPECTED.drop(columns="name"))
