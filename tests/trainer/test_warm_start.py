"""A warm start evaluates its starting model, which competes for "best"."""

import json
import runpy
import shutil

import numpy as np
import pytest

from ctrforge.store.model import SavedModel
from tests.standins import LATEST, install  # noqa: F401
from tests.support.helpers import events, make_dataset, make_schema, random_table
from tests.support.launching import assert_same_weights
from tests.trainer.test_checkpoints import interrupted, normalised  # noqa: F401
from trainer import train


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the datasets `right` and `wrong`, whose labels are opposite, and two models of `right`."""
    folder = tmp_path_factory.mktemp("warm")
    schema = make_schema()
    rows = random_table(schema, 400)
    clicked = rows["d0"].to_numpy() + np.random.default_rng(0).standard_normal(400) > 0
    for name, labels in {"right": clicked, "wrong": ~clicked}.items():
        labelled = rows.drop_columns("label").append_column("label", [labels.astype(np.float32)])
        make_dataset(folder / name, labelled, schema)
    settings = {"train_data": folder / "right", "valid_data": folder / "right", "batch_size": 40, "lr": 0.02}
    train(**settings, max_iter=20, model_dir=folder / "plain", hidden=[4], dim=2, dropout=0)
    train(**settings, max_iter=20, model_dir=folder / "normalised", model=normalised)
    return folder


@pytest.fixture
def harmful(folder, tmp_path):
    """Settings with which training makes the model in `tmp_path / "prod"` worse, and replaces it."""
    prod = shutil.copytree(folder / "plain", tmp_path / "prod")
    data = {"train_data": folder / "wrong", "valid_data": folder / "right", "batch_size": 40}
    return {**data, "init_from": prod, "model_dir": prod, "lr": 0.05, "max_iter": 20, "eval_interval": 10}


def auc_of(model):
    return json.loads((model / "metrics.json").read_text())["auc"]


@pytest.mark.parametrize(
    "change", [{}, {"eval_interval": 0}, {"eval_start": 15}, {"metric": "logloss"}], ids=str
)
def test_a_worse_model_does_not_replace_the_starting_one(harmful, folder, change, capsys):
    result = train(**{**harmful, **change})
    assert (result["saved_step"], result["best_step"], result["steps"]) == (0, 0, 20)
    assert result["auc"] == pytest.approx(auc_of(folder / "plain"))
    assert_same_weights(harmful["model_dir"], folder / "plain")
    assert events(harmful["model_dir"], "validation")[0]["step"] == 0
    assert "warning: no trained model beat the model of --init_from" in capsys.readouterr().err
    assert train(**{**harmful, **change}) == result


def test_a_better_or_the_last_model_does_replace_it(harmful, folder):
    better = train(**{**harmful, "train_data": folder / "right"})
    assert better["saved_step"] > 0
    assert better["auc"] > auc_of(folder / "plain")
    last = train(**harmful, keep="last")
    assert (last["saved_step"], last["best_step"]) == (20, 0)
    assert last["auc"] < better["auc"]


def test_the_starting_model_uses_up_no_patience_and_meets_no_target(harmful, folder):
    result = train(**{**harmful, "max_iter": 0}, patience=1, target=auc_of(folder / "plain") - 0.001)
    assert (result["saved_step"], result["steps"]) == (0, 20)


@pytest.mark.parametrize(("method", "call"), [("validate", 1), ("train", 1), ("validate", 3)])
def test_the_starting_model_still_competes_after_resuming(harmful, folder, interrupted, method, call):  # noqa: F811
    interrupted(harmful, method, call)
    assert train(**harmful)["saved_step"] == 0
    assert_same_weights(harmful["model_dir"], folder / "plain")
    assert [event["step"] for event in events(harmful["model_dir"], "validation")] == [0, 10, 20]


@pytest.mark.parametrize("name", ["plain", "normalised"])
def test_the_starting_model_competes_on_hugectr(harmful, folder, install, name):  # noqa: F811
    install()
    result = train(**{**harmful, "init_from": folder / name}, engine="hugectr", gpus=[[0, 1]])
    assert result["saved_step"] == 0
    first = events(harmful["model_dir"], "validation")[0]
    assert [first["auc"], result["auc"]] == pytest.approx([auc_of(folder / name)] * 2, abs=1e-3)
    saved, start = (SavedModel.find(model).weights() for model in (harmful["model_dir"], folder / name))
    np.testing.assert_array_equal(saved.dense, start.dense)
    np.testing.assert_array_equal(saved.statistics, start.statistics)


def test_hugectr_warns_if_it_cant_evaluate_the_starting_model(harmful, folder, install, capsys):  # noqa: F811
    install(LATEST)
    result = train(**{**harmful, "init_from": folder / "normalised"}, engine="hugectr", gpus=[[0]])
    assert result["saved_step"] > 0
    assert "can't evaluate the model of --init_from" in capsys.readouterr().err


def test_the_starting_model_competes_in_a_dry_runs_script(harmful, folder, install, tmp_path):  # noqa: F811
    install()
    settings = {**harmful, "model_dir": tmp_path / "bare", "engine": "hugectr", "gpus": [[0]]}
    (tmp_path / "script.py").write_text(train(**settings, dry_run=True)["script"])
    auc = runpy.run_path(str(tmp_path / "script.py"))["auc"]
    assert auc == pytest.approx(auc_of(folder / "plain"), abs=1e-3)
