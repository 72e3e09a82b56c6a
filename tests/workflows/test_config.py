from pathlib import Path

import pytest

from sbi_lens import Config, InputError, load_config


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "configs").iterdir()), ids=lambda p: p.stem
)
def test_built_in_configs_load_by_name_and_survive_json(path):
    config = load_config(path.stem)
    assert config == load_config(path)
    assert (
        type(config).model_validate_json(config.model_dump_json()).model_dump()
        == config.model_dump()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[prior]\nmu_dn = 11", "prior.mu_dn: unknown key. Did you mean mu_dm"),
        ("[prior]\nmu_dm = [10, 12]", "prior.mu_dm: Write a number"),
        ("[prior]\nmu_dm = { uniform = [12, 10] }", "prior.mu_dm: the lower limit"),
        ("[prior]\nsigma_dm = { normal = [0.1, 0.1] }", "sigma_dm must stay at or above"),
        ("[survey]\nz_source = 0.3", "z_source must reach"),
        ("[survey.truth]\nmu_dn = 11", "mu_dn: unknown key"),
        ("[survey]\nhalo = 'contracted'\ntruth = { mu_dm = 11 }", "no effect on contracted"),
        ("[model", "not valid TOML"),
        pytest.param("a = " + "[" * 2000 + "]" * 2000, "not valid TOML", id="nested"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=f"mine.toml.*{message}"):
        load_config(tmp_path / "mine.toml")


def test_a_mistake_in_python_is_an_input_error():
    with pytest.raises(InputError, match=r"Config: prior\.mu_dn: unknown key"):
        Config(prior={"mu_dn": 11})


def test_mocks_take_the_selection_of_the_model_unless_they_state_one():
    config = Config(model={"min_magnification": 2}, survey={"min_magnification": 3})
    for same in config, Config(**config.model_dump()):
        limits = [same.simulator(p).min_magnification for p in ("training", "survey")]
        assert limits == [2, 3]
    same = Config(**Config(model={"min_magnification": 2}).model_dump())
    assert same.simulator("survey").min_magnification == 2
