# ruff: noqa: F811
"""Models and datasets from before an eviction, and what is trained after one."""

import json
import runpy
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from benchmarks.retraining import MAX_AUC_LOSS, Simulation
from ctrforge import DataError, models
from ctrforge.store.model import SavedModel
from inference import Predictor, export
from preprocess import Categorify, Workflow, preprocess
from tests.standins import TARGET, install  # noqa: F401
from tests.support.days import SETTINGS, day_rows, preprocess_days
from tests.support.helpers import ROOT
from trainer import train
from trainer.planning import evicted_rows

TWO_TABLES = {"model": models.wdl, "hidden": [4], "dim": 2, "batch_size": 20, "lr": 0.02}


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Six days. Day 3 is the first to reuse ids, which are those of values last seen on day 0 or 1."""
    return preprocess_days(tmp_path_factory.mktemp("days"), 6, evict_after=2)


def fit(day, folder, **settings):
    train(train_data=day / "train", valid_data=day / "valid", model_dir=folder, keep="last", **settings)
    return folder


@pytest.fixture(scope="module")
def first_model(days):
    return fit(days[0], days[0].parent / "model", **SETTINGS, max_iter=30)


def vectors_by_value(folder):
    """Each trained row of a model by its table, column and raw value, read without the product's help."""
    model, found = SavedModel.find(folder), {}
    for table, rows in enumerate(model.weights().tables):
        by_key = dict(zip(rows.keys.tolist(), rows.vectors.tolist(), strict=True))
        for slot, offset in zip(model.schema.sparse[table], model.schema.offsets[table], strict=True):
            (file,) = folder.glob(f"workflow/categories/*.{slot.name}.parquet")
            for entry in pq.read_table(file).to_pylist():
                if entry["id"] + offset in by_key:
                    found[table, slot.name, entry["value"]] = by_key[entry["id"] + offset]
    return found


@pytest.mark.parametrize(
    "engine",
    [
        {"engine": "embedded"},
        {"engine": "embedded", "kernels": "reference"},
        pytest.param({"engine": "hugectr", "gpus": [[0]]}, marks=pytest.mark.slow),
    ],
    ids=["tuned", "reference", "hugectr"],
)
def test_a_warm_start_keeps_the_rows_of_kept_values_and_no_others(
    days, engine, install, tmp_path, monkeypatch
):
    monkeypatch.setattr(evicted_rows, "_ROWS_PER_CHUNK", 4)
    old = vectors_by_value(fit(days[1], tmp_path / "old", **TWO_TABLES, max_iter=60))
    if engine["engine"] == "hugectr":
        install(TARGET)
    unmoved = {"batch_size": 20, "num_epochs": 1, "lr": 0, **engine}
    new = vectors_by_value(fit(days[4], tmp_path / "new", init_from=tmp_path / "old", **unmoved))
    evicted, arrived = old.keys() - new.keys(), new.keys() - old.keys()
    assert {key[:2] for key in evicted} >= {(0, "ad"), (1, "ad"), (1, "tags")}
    assert {key: new[key] for key in old.keys() - evicted} == {key: old[key] for key in old.keys() - evicted}
    assert {value for _, column, value in arrived if column == "ad"} == set(day_rows(4).ad)
    assert not [key for key in arrived if new[key] in old.values()]
    assert np.abs(np.concatenate([new[key] for key in arrived])).max() <= 0.05
    assert np.abs(np.concatenate([old[key] for key in evicted])).max() > 0.2


def test_a_model_keeps_the_ids_that_were_reused_before_it_was_trained(days, tmp_path):
    old = vectors_by_value(fit(days[3], tmp_path / "old", **SETTINGS, max_iter=30))
    new = vectors_by_value(fit(days[4], tmp_path / "new", init_from=tmp_path / "old", lr=0, max_iter=1))
    assert old.items() <= new.items()


def test_a_value_that_gets_its_old_id_back_is_not_confused_with_the_one_between(tmp_path):
    recipe = {"workflow": Workflow("word" >> Categorify(), label="y"), "evict_after": 1}
    days = [tmp_path / name for name in "0123"]
    for day, words in zip(days, ["ak", "bk", "ak", "akc"], strict=True):
        rows = pd.DataFrame({"word": list(words) * 20, "y": [0, 1] * (10 * len(words))})
        preprocess(train=rows, valid=rows, output=day, **recipe)
        recipe = {"workflow": day, "extend": True}
    for day, keeps_first in [(0, True), (1, False), (2, True)]:
        old = vectors_by_value(fit(days[day], tmp_path / f"old{day}", **SETTINGS, max_iter=5))
        new = fit(days[3], tmp_path / f"new{day}", init_from=tmp_path / f"old{day}", lr=0, max_iter=1)
        assert (vectors_by_value(new)[0, "word", "a"] in old.values()) == keeps_first


@pytest.mark.parametrize("engine", ["embedded", pytest.param("hugectr", marks=pytest.mark.slow)])
def test_a_warm_start_survives_the_eviction_of_every_row(engine, install, tmp_path):
    recipe = {"workflow": Workflow("word" >> Categorify(), label="y"), "evict_after": 1}
    for day in ("ab", "cd"):
        rows = pd.DataFrame({"word": list(day) * 20, "y": [0, 1] * 20})
        preprocess(train=rows, valid=rows, output=tmp_path / day, **recipe)
        recipe = {"workflow": tmp_path / day, "extend": True}
    old = fit(tmp_path / "ab", tmp_path / "old", **SETTINGS, max_iter=2)
    if engine == "hugectr":
        install(TARGET)
    new = fit(tmp_path / "cd", tmp_path / "new", init_from=old, batch_size=20, max_iter=2, engine=engine)
    assert {value for _, _, value in vectors_by_value(new)} == {"c", "d"}


def test_a_window_is_refused_only_if_it_holds_a_reused_id(cli, days, tmp_path):
    def run(*datasets):
        return cli("train", "-t", *datasets, days[5] / "train", "-v", days[5] / "valid", "--dry_run")

    assert "on 240 rows" in run(days[4] / "train").err
    run(days[1] / "train").refused(
        days[1] / "train", "column 'ad'", "has since been evicted", "--evict_after"
    )
    # These rows are as old, but only one column has a value that was evicted later: the list column.
    rows = day_rows(1).assign(ad="never seen")
    tagged = preprocess(train=rows, workflow=days[1], output=tmp_path / "tagged")
    run(tagged["train"]).refused("column 'tags'")
    harmless = preprocess(
        train=rows.assign(tags="never seen"), workflow=days[1], output=tmp_path / "harmless"
    )
    assert "on 240 rows" in run(harmless["train"]).err
    again = preprocess(train=day_rows(1), workflow=days[5], output=tmp_path / "again")
    assert "on 240 rows" in run(again["train"]).err


def test_an_older_model_or_dataset_is_refused_although_the_sizes_agree(cli, days, tmp_path):
    old, new = (fit(days[day], tmp_path / str(day), **SETTINGS, max_iter=1) for day in (4, 5))
    assert SavedModel.find(old).provenance.cardinalities == SavedModel.find(new).provenance.cardinalities
    cli("evaluate", "--model_dir", old, "--data", days[5] / "valid").refused(
        "another workflow", "--init_from"
    )
    cli("evaluate", "--model_dir", new, "--data", days[4] / "valid").refused("another workflow")
    cli("train", "-t", days[4] / "train", "-v", days[4] / "valid", "--init_from", new).refused(
        "another workflow"
    )
    # The first release carries an ancestor's rows over as they are, so it must find none.
    assert json.loads((days[5] / "train/_manifest.json").read_text())["workflow_ancestors"] == []


def test_what_records_no_workflow_is_refused_or_warned_of(cli, days, tmp_path):
    """NVTabular's datasets, and the models trained on them, can be compared only by their cardinalities."""
    foreign = shutil.copytree(days[4], tmp_path / "foreign")
    for name in ("train", "valid"):
        (foreign / name / "_manifest.json").unlink()
        part = foreign / name / "part_0.parquet"
        pq.write_table(pq.read_table(part).replace_schema_metadata(None), part)
    old, new = (fit(day, tmp_path / f"of {day.name}", **SETTINGS, max_iter=1) for day in (foreign, days[5]))
    command = ["train", "-t", days[5] / "train", "-v", days[5] / "valid", "--dry_run", "--init_from"]
    cli(*command, old).refused("evicted ids")
    cli("evaluate", "--model_dir", new, "--data", foreign / "valid").refused("evicted ids")
    (old / "manifest.json").unlink()
    assert "does not record its workflow" in cli(*command, old).err
    assert "does not record its workflow" not in cli(*command, new).err


def test_a_warm_start_needs_the_record_of_reused_ids(days, first_model, tmp_path):
    day = shutil.copytree(days[4], tmp_path / "day")
    (day / "train/_reused_ids").unlink()
    with pytest.raises(DataError, match="_reused_ids can't be read"):
        fit(day, tmp_path / "model", init_from=first_model, max_iter=1)


@pytest.mark.slow
def test_an_export_scores_reused_ids_and_holds_no_pending_value(days, first_model, tmp_path, monkeypatch):
    rows = pd.concat([day_rows(6), day_rows(6, 1).assign(ad="someone-rare")])
    flags = {"workflow": days[5], "extend": True, "freq_threshold": 2}
    assert preprocess(train=rows, valid=rows, output=tmp_path / "day", **flags)["evicted"]
    model = fit(tmp_path / "day", tmp_path / "model", init_from=first_model, batch_size=20, max_iter=30)
    export(model_dir=model, output=tmp_path / "served/model.onnx")

    def holds_rare_value(folder):
        return any("someone-rare" in str(pq.read_table(f).to_pydict()) for f in folder.rglob("*.parquet"))

    assert holds_rare_value(model)
    assert not holds_rare_value(tmp_path / "served")
    rows = pd.concat([rows, day_rows(0), day_rows(4)])
    example = runpy.run_path(ROOT / "examples/score_onnx.py")["Model"](tmp_path / "served/model.onnx")
    expected = Predictor(model).score(rows)
    assert example.score(rows.to_dict("records"))[:, 0] == pytest.approx(expected, abs=1e-5)
    (model / "workflow/history/0.pending.parquet").unlink()  # scoring fetches no history
    assert Predictor(model).score(rows).tolist() == expected.tolist()


@pytest.mark.slow
def test_weeks_of_changing_ids_keep_the_tables_bounded_and_the_auc_of_a_refit(tmp_path):
    days = Simulation(days=11, window=3, rows_per_day=4000, batch_size=64).run(tmp_path, compared_days=2)
    assert days["table rows"][11] <= 1.05 * days["ids"][7] < 0.7 * days["ids without eviction"][11]
    aucs = days.mean()
    assert days["refit"].min() > 0.68
    assert aucs["warm"] >= aucs["growing"] - MAX_AUC_LOSS
    assert min(aucs["warm"], aucs["window"]) >= aucs["refit"] - MAX_AUC_LOSS
