"""Config files, recipes and study files mean what they seem to say."""

import json

import pytest

from ctrforge import SettingsError
from ctrforge.flags import read_mapping
from trainer.settings import TrainSettings
from trainer.task import command
from vertex.tuning.study import Study


@pytest.fixture
def settings_of(tmp_path):
    def read(text):
        (tmp_path / "config").write_text(text)
        values = command.read(["--config", str(tmp_path / "config"), "-t", "train", "-v", "valid"])
        return TrainSettings.from_values(values)

    return read


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("max_iter", "010", 10),
        ("max_iter", "09", 9),
        ("max_iter", "1_000", 1000),
        ("max_iter", "1e3", 1000),
        ("max_iter", "0x10", 16),
        ("lr", "1e-3", 0.001),
        ("lr", "0.10", 0.1),
        ("shuffle", "off", False),
        ("slot_size_array", "[010, 20]", (10, 20)),
        ("model_dir", "1.10", "1.10"),
        ("model_dir", "2024_01_31", "2024_01_31"),
        ("run_name", "007", "007"),
        ("run_name", "12e3", "12e3"),
        ("run_name", "12:30", "12:30"),
        ("run_name", "2024-01-31", "2024-01-31"),
        ("run_name", "=", "="),
    ],
)
def test_a_yaml_value_is_read_as_it_is_written(settings_of, name, written, expected):
    found = getattr(settings_of(f"{name}: {written}"), name)
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_iter: 1:30", "--max_iter must be a whole number, not '1:30'"),
        ("run_name: no", "put yes, no, on and off in quotes"),
        ("lr: 0.1\nseed: 1\nlr: 0.2", "config gives 'lr' twice, at lines 1 and 3"),
        ("model_args: {dim: 2, 'dim': 4}", "gives 'dim' twice, at line 1"),
        ("max_iter: 1\nmax-iter: 2", "gives 'max_iter' twice"),
        ('{"lr": 0.1, "lr": 0.2}', "gives 'lr' twice"),
        ('{"model_args": {"dim": 2, "dim": 4}}', "gives 'dim' twice"),
    ],
)
def test_an_ambiguous_config_is_refused(settings_of, text, message):
    with pytest.raises(SettingsError, match=message):
        settings_of(text)


def test_keys_are_names_and_merged_ones_may_be_overridden(tmp_path):
    (tmp_path / "a.yaml").write_text("base: &base {on: 1e-3, 010: 2}\nother: {<<: *base, 010: 3}")
    assert read_mapping(str(tmp_path / "a.yaml"), "")["other"] == {"on": 0.001, "010": 3}


def test_a_recipe_keeps_its_names_and_numbers(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("y,010,1.10\n1,9,a\n0,30,b\n")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "label: y\nfeatures:\n- {columns: 010, operators: {Clip: {max_value: 010}}}\n"
        "- {columns: 1.10, operators: Categorify}\n"
    )
    words = [
        "preprocess",
        "--train",
        tmp_path / "rows.csv",
        "--workflow",
        recipe,
        "--output",
        tmp_path / "out",
    ]
    assert set(cli(*words, "--json").json["columns"]) == {"010", "1.10"}
    clipped = json.loads((tmp_path / "out/workflow/workflow.json").read_text())["features"][0]
    assert clipped["steps"][0]["arguments"]["max_value"] == 10
    recipe.write_text(recipe.read_text() + "features: []\n")
    cli(*words).refused("recipe.yaml gives 'features' twice")


def test_a_column_that_yaml_takes_for_a_boolean_is_refused(cli, tmp_path):
    (tmp_path / "config.yaml").write_text("names: [click, no, price]")
    cli("preprocess", "--config", tmp_path / "config.yaml").refused("`names` takes column names", "in quotes")


def test_a_study_has_decimal_values_and_no_field_twice(tmp_path):
    file = tmp_path / "study.yaml"
    file.write_text(
        "metrics: [{metricId: AUC, goal: MAXIMIZE}]\n"
        "parameters:\n- parameterId: dim\n  discreteValueSpec: {values: [004, 010]}\n"
    )
    assert Study.read(str(file)).parameters[0].values == (4, 10)
    file.write_text(file.read_text() + "  parameter_id: lr\n")
    with pytest.raises(SettingsError, match="a parameter gives 'parameterId' twice"):
        Study.read(str(file))
