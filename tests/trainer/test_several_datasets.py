# ruff: noqa: F811
"""Training on several datasets of one lineage."""

import json
import shutil
import signal
from dataclasses import replace

import pandas as pd
import pytest

from ctrforge import DataError, SettingsError
from ctrforge.data.dataset import Dataset
from ctrforge.data.joined import join_datasets
from ctrforge.engines.embedded.learner import EmbeddedLearner
from ctrforge.engines.embedded.multiprocess.follower import DatasetReference
from inference import evaluate
from preprocess import Workflow, preprocess
from tests.standins import TARGET, install  # noqa: F401
from tests.support.days import FEATURES, SETTINGS, day_rows, preprocess_days
from tests.support.helpers import make_dataset, make_schema, random_table, weight_files
from tests.support.launching import as_flags, assert_same_weights
from tests.support.studies import listed, write_study
from trainer import train


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    return preprocess_days(tmp_path_factory.mktemp("days"), 4)


@pytest.fixture
def window(days):
    """The settings of a run on the last three days."""
    return {**SETTINGS, "train_data": [day / "train" for day in days[1:]], "valid_data": days[3] / "valid"}


def as_one_dataset(days, folder):
    """The last three days' raw rows, transformed together by the last day's workflow."""
    rows = pd.concat(map(day_rows, (1, 2, 3)))
    return preprocess(train=rows, workflow=days[3], output=folder, shuffle=False)["train"]


@pytest.mark.parametrize(
    "engine",
    [
        {"engine": "embedded", "shuffle": False},
        pytest.param(
            {"engine": "embedded", "shuffle": False, "gpus": [[0, 1]], "device": "cpu"},
            marks=pytest.mark.slow,
        ),
        pytest.param({"engine": "hugectr", "gpus": [[0]]}, marks=pytest.mark.slow),
    ],
    ids=["embedded", "two ranks", "hugectr"],
)
def test_a_window_trains_like_one_dataset_of_its_rows(days, window, engine, install, tmp_path):
    if engine["engine"] == "hugectr":
        install(TARGET)
    settings = {**window, **engine, "num_epochs": 2, "keep": "last"}
    found = train(**settings, model_dir=tmp_path / "window")
    settings["train_data"] = as_one_dataset(days, tmp_path / "data")
    assert found["steps"] == train(**settings, model_dir=tmp_path / "one")["steps"] == 36
    assert_same_weights(tmp_path / "window", tmp_path / "one", tolerance=0)
    raw = evaluate(model_dir=tmp_path / "window", data=day_rows(3, 60), engine="embedded")
    assert raw["auc"] == pytest.approx(found["auc"])


def test_an_interrupted_window_resumes_exactly_and_another_window_is_refused(window, tmp_path, monkeypatch):
    settings = {**window, "max_iter": 40, "eval_interval": 5}
    train(**settings, model_dir=tmp_path / "unbroken")
    real, calls = EmbeddedLearner.train, iter(range(1000))

    def signalling(*arguments):
        if next(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(EmbeddedLearner, "train", signalling)
    with pytest.raises(SystemExit, match="143"):
        train(**settings, model_dir=tmp_path / "resumed")
    with pytest.raises(SettingsError, match="the training data"):
        train(**{**settings, "train_data": window["train_data"][::-1]}, model_dir=tmp_path / "resumed")
    train(**settings, model_dir=tmp_path / "resumed")
    assert weight_files(tmp_path / "resumed") == weight_files(tmp_path / "unbroken")


def test_the_flag_takes_several_paths_in_any_order_and_a_repeated_flag_replaces_them(cli, days, tmp_path):
    paths = [str(days[day] / "train") for day in (3, 0, 1)]
    command = ["train", "-t", *paths, "-v", days[3] / "valid", *as_flags(SETTINGS), "--max_iter=2"]
    assert "on 360 rows" in cli(*command, "--model_dir", tmp_path / "a").err
    assert "on 120 rows" in cli(*command, "--model_dir", tmp_path / "b", "-t", paths[0]).err
    recorded = [json.loads((tmp_path / name / "manifest.json").read_text())["settings"] for name in "ab"]
    assert [settings["train_data"] for settings in recorded] == [paths, paths[0]]


def test_datasets_that_dont_belong_together_are_refused(cli, days, tmp_path):
    def run(*paths, valid=days[3] / "valid"):
        return cli("train", "-t", *paths, "-v", valid, "--dry_run")

    newest = days[3] / "train"
    afresh = preprocess(train=day_rows(2), workflow=Workflow(FEATURES, label="click"), output=tmp_path / "a")
    branch = preprocess(train=day_rows(9), workflow=days[1], extend=True, output=tmp_path / "b")
    for other in (afresh["train"], branch["train"]):
        run(other, newest).refused(other, "not of one lineage", "--extend")
    run(newest, newest / "_file_list.txt").refused("Name each dataset once")
    run(days[2] / "train", newest, valid=days[2] / "valid").refused("another workflow")
    run(tmp_path / "absent", newest).refused("absent does not exist")
    with pytest.raises(SettingsError, match="empty list"):
        train(train_data=[], valid_data=newest)
    with pytest.raises(SettingsError, match="table of raw rows"):
        train(train_data=[newest, day_rows(1)], valid_data=newest)


def test_datasets_without_a_workflow_join_if_their_columns_and_sizes_agree(tmp_path):
    def made(name, **changes):
        schema = make_schema(**changes)
        return make_dataset(tmp_path / name, random_table(schema, 30), schema)

    first = made("first")
    assert join_datasets([first, made("alike")]).rows == 60
    with pytest.raises(DataError, match="not of one lineage"):
        join_datasets([first, made("larger", sizes=(8, 50, 3))])
    with pytest.raises(DataError, match="differ in the continuous columns: d0, d1 against d0"):
        join_datasets([first, made("narrower", dense=1)])


def test_a_rank_on_another_machine_finds_its_own_copies(days, tmp_path):
    copies = [shutil.copytree(day / "train", tmp_path / day.name) for day in days[2:]]
    reference = DatasetReference.of(join_datasets([Dataset.open(copy) for copy in copies]))
    for copy in copies:
        shutil.rmtree(copy)
    found = replace(reference, locations=[str(day / "train") for day in days[2:]]).open()
    assert [part.path.parent.parent for part in found.parts] == days[2:]


@pytest.mark.slow
def test_a_study_tunes_on_a_window(cli, days, window, tmp_path):
    study = write_study(tmp_path, listed("lr", 0.01))
    command = [
        "tune",
        "--study",
        study,
        "--output",
        tmp_path / "study",
        "--max_trial_count",
        1,
        "--json",
        "--",
    ]
    command += ["-v", window["valid_data"], "--hidden", 4, "--max_iter", 2, "-t"]
    assert cli(*command, *window["train_data"]).json["best_trial"] == "1"
    assert "on 360 rows" in (tmp_path / "study/1/trial.log").read_text()
    cli(*command, *window["train_data"][1:]).refused("a study that differs in the data")
