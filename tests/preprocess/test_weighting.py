"""--weight and --negative_rate, as far as the dataset."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ctrforge import DataError, SettingsError
from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.loader import Batches
from preprocess import Categorify, Workflow, preprocess
from preprocess.execution.weighting import downsampled
from tests.support.clicks import click_log
from trainer import train

LOG = click_log(2000).assign(row=range(2000))


def stored(folder):
    return pd.read_parquet(folder / "part_0.parquet")


def versions(output):
    files = ["train/_manifest.json", "valid/_manifest.json", "workflow/workflow.json"]
    return [json.loads((output / file).read_text())["format_version"] for file in files]


@pytest.mark.parametrize("how", ["flag", "yaml", "python", "fitted"])
def test_each_row_keeps_its_weight(how, tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "{label: click, weight: w, features: [{columns: site, operators: Categorify}]}"
    )
    recipe = {
        "flag": {"label": "click", "weight": "W"},
        "yaml": {"workflow": tmp_path / "recipe.yaml"},
        "python": {"workflow": Workflow("site" >> Categorify(), label="click", weight="w")},
        "fitted": {"workflow": tmp_path / "first"},
    }[how]
    if how == "fitted":
        preprocess(train=LOG, output=tmp_path / "first", label="click", weight="w", keep_columns="row")
    result = preprocess(train=LOG, valid_fraction=0.2, output=tmp_path, keep_columns="row", **recipe)
    assert "w" not in result["columns"]
    rows = pd.concat([stored(tmp_path / name) for name in ("train", "valid")]).sort_values("row")
    assert rows["w"].tolist() == LOG["w"].tolist()
    assert versions(tmp_path) == [2, 2, 2]
    (batch,) = Batches(tmp_path / "train", 5000)
    assert batch["w"].tolist() == stored(tmp_path / "train")["w"].tolist()


def test_validation_files_may_lack_the_weight_and_training_files_may_not(tmp_path):
    plain = LOG.drop(columns="w")
    preprocess(train=LOG, valid=plain, output=tmp_path, label="click", weight="w")
    assert [Dataset.open(tmp_path / name).weight for name in ("train", "valid")] == ["w", None]
    again = {"train": plain, "valid": plain, "workflow": tmp_path, "output": tmp_path / "again"}
    with pytest.raises(DataError, match="no column 'w'"):
        preprocess(**again)
    preprocess(**again, weight="")
    assert versions(tmp_path / "again") == [1, 1, 1]
    assert Dataset.open(tmp_path / "again/train").provenance == Dataset.open(tmp_path / "train").provenance


def test_a_presets_weight_follows_its_columns_in_a_file_without_a_header(raw, tmp_path):
    lines = (raw / "valid.tsv").read_text().splitlines()
    (tmp_path / "rows.tsv").write_text("".join(f"{line}\t{n}\n" for n, line in enumerate(lines)))
    files = {"train": tmp_path / "rows.tsv", "valid": raw / "valid.tsv"}
    preprocess(**files, output=tmp_path, preset="criteo", weight="w", shuffle=False)
    assert stored(tmp_path / "train")["w"].tolist() == list(range(len(lines)))
    assert stored(tmp_path / "train").drop(columns="w").equals(stored(tmp_path / "valid"))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("-2", "weight is -2"),
        ("", "weight is missing"),
        ("inf", "weight is inf"),
        ("1e39", "weight is 1e+39"),
        ("x", "'x' is not a number"),
    ],
)
def test_a_bad_weight_is_refused_with_its_line_or_skipped(text, problem, cli, tmp_path):
    (tmp_path / "rows.csv").write_text(f"y,w,site\n1,1,a\n0,{text},b\n0,0.5,a\n")
    command = [
        "preprocess",
        "--train",
        tmp_path / "rows.csv",
        "--label",
        "y",
        "--weight",
        "w",
        "--output",
        tmp_path,
    ]
    cli(*command).refused("rows.csv, line 3, column 'w'", problem)
    assert cli(*command, "--on_bad_rows", "skip", "--json").json["skipped_rows"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight": "click"}, "both be the weight and have another role"),
        ({"weight": "w", "keep_columns": "w"}, "both be the weight and have another role"),
        ({"weight": "w", "continuous": "w"}, "two roles"),
        ({"negative_rate": 0}, "above 0 and up to 1"),
        ({"negative_rate": 10}, "above 0 and up to 1"),
        ({"negative_rate": 1e-9}, "keeps none of the"),
        ({"negative_rate": 0.5, "regression": True}, "does not apply to regression"),
        ({"weight": "w", "label": (), "preset": "ncf"}, "does not apply to ranking"),
    ],
)
def test_what_cant_work_is_refused(settings, message, tmp_path):
    with pytest.raises((SettingsError, DataError), match=message):
        preprocess(**{"label": "click", **settings}, train=LOG.assign(other=LOG.row % 2), output=tmp_path)


def test_downsampling_drops_only_negative_training_rows(tmp_path):
    def run(name, **settings):
        common = {"label": "click", "keep_columns": "row", "valid_fraction": 0.2}
        preprocess(train=LOG, output=tmp_path / name, **common, **settings)
        return [stored(tmp_path / name / part) for part in ("train", "valid")]

    train, valid = run("all", negative_rate=1)
    sampled, sampled_valid = run("sampled", negative_rate=0.25)
    assert sampled_valid.equals(valid)
    assert set(sampled.row[sampled.click == 1]) == set(train.row[train.click == 1])
    assert (sampled.click == 0).sum() / (train.click == 0).sum() == pytest.approx(0.25, abs=0.03)
    assert sampled.set_index("row").equals(train.set_index("row").loc[sampled.row])
    assert (versions(tmp_path / "all"), versions(tmp_path / "sampled")) == ([1, 1, 1], [2, 1, 1])

    parts = [Dataset.open(tmp_path / name / "train") for name in ("all", "sampled")]
    assert [data.negative_rate for data in parts] == [1, 0.25]
    with pytest.raises(DataError, match=r"without --negative_rate, and .* with --negative_rate 0\.25"):
        _ = replace(parts[0], parts=parts[0].parts + parts[1].parts).negative_rate


def test_the_sample_depends_on_the_seed_and_not_on_the_blocks():
    table = pa.table({"y": np.zeros(500), "row": np.arange(500)})

    def kept(size, seed):
        blocks = (table.slice(start, size) for start in range(0, 500, size))
        return pa.concat_tables(downsampled(blocks, Schema(("y",), (), ()), 0.3, seed))["row"].to_pylist()

    assert kept(500, 0) == kept(7, 0) != kept(500, 1)


@pytest.mark.parametrize("settings", [{"negative_rate": 0.5}, {"weight": "row"}], ids=str)
def test_a_window_of_datasets_that_are_weighted_differently_is_refused(settings, tmp_path):
    first = preprocess(train=LOG, valid=LOG, label="click", drop="row", output=tmp_path / "first")
    second = preprocess(train=LOG, workflow=first["workflow"], **settings, output=tmp_path / "second")
    for window in ([first["train"], second["train"]], [second["train"], first["train"]]):
        with pytest.raises(DataError, match=f"differ in the {next(iter(settings))}"):
            train(train_data=window, valid_data=first["valid"], model_dir=tmp_path / "model", dry_run=True)
