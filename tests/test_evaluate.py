import json
import shutil

import pandas as pd
import pytest

from ctrforge.data import criteo
from inference import evaluate
from preprocess import preprocess
from trainer import train


@pytest.fixture(scope="module")
def expected(model):
    metrics = json.loads((model / "metrics.json").read_text())
    return pytest.approx({name: metrics[name] for name in ("rows", "auc", "logloss")}, abs=1e-5)


@pytest.mark.parametrize(
    "more", [[], ["--batch_size", 1], ["--batch-size", 1000], ["--kernels", "reference"]]
)
def test_it_repeats_the_trainers_result(cli, own_model, data, expected, more):
    assert (
        cli("evaluate", "--model_dir", own_model, "--data", data / "valid", "--json", *more).json == expected
    )


def test_file_lists_raw_files_and_frames_give_the_same(model, data, raw, expected):
    frame = pd.read_csv(
        raw / "valid.tsv", sep="\t", names=criteo.COLUMNS, dtype=dict.fromkeys(criteo.CATEGORICAL, str)
    )
    for source in (data / "valid/_file_list.txt", raw / "valid.tsv", frame):
        assert evaluate(model_dir=model, data=source) == expected


def test_data_of_another_workflow_is_refused_even_at_equal_sizes(cli, model, raw, tmp_path):
    rows = [line.split("\t") for line in (raw / "train.tsv").read_text().splitlines()]
    rows[0][1] = "123456"
    (tmp_path / "other.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    preprocess(train=tmp_path / "other.tsv", output=tmp_path, preset="criteo")
    cli("evaluate", "--model_dir", model, "--data", tmp_path / "train").refused(
        "another workflow", "fingerprint"
    )


def test_transformed_rows_dont_pass_for_raw_ones(cli, model, data, tmp_path):
    shutil.copy(data / "valid/part_0.parquet", tmp_path)
    for source in (tmp_path / "part_0.parquet", tmp_path):
        cli("evaluate", "--model_dir", model, "--data", source).refused(
            "part_0.parquet is already preprocessed"
        )
    pd.read_parquet(tmp_path / "part_0.parquet").to_csv(tmp_path / "rows.csv")
    assert "no value of C1, C2" in cli("evaluate", "--model_dir", model, "--data", tmp_path / "rows.csv").err


def test_a_model_without_its_workflow_takes_datasets_only(cli, small, own_data, raw, tmp_path):
    shutil.rmtree(own_data / "workflow")
    train(**{**small, "train_data": own_data / "train"}, model_dir=tmp_path / "model")
    command = ["evaluate", "--model_dir", tmp_path / "model", "--json", "--data"]
    assert cli(*command, own_data / "valid").json["rows"] == 1111
    cli(*command, raw / "valid.tsv").refused("has no workflow for raw rows")


def flip(content):
    return content[:40] + bytes([content[40] ^ 1]) + content[41:]


@pytest.mark.parametrize("damage", [None, lambda content: content[:-4], flip], ids=["gone", "cut", "flipped"])
@pytest.mark.parametrize(
    "name",
    [
        "manifest.json",
        "deepfm.json",
        "deepfm_dense_0.model",
        "deepfm0_sparse_0.model/key",
        "deepfm0_sparse_0.model/slot_id",
        "deepfm0_sparse_0.model/emb_vector",
        "workflow/workflow.json",
        "workflow/categories/0.C1.parquet",
    ],
)
def test_a_damaged_model_file_is_named(cli, own_model, raw, name, damage):
    file = own_model / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    cli("evaluate", "--model_dir", own_model, "--data", raw / "valid.tsv").refused(own_model, name)
