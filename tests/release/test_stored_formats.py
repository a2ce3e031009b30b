"""What a release stored must open in every later one."""

import csv
import json
import shutil

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss

from ctrforge.data.dataset import DATASET_FORMAT, Dataset
from ctrforge.store.model import CHECKPOINT_FORMAT, MODEL_FORMAT, WORKFLOW_FORMAT, SavedModel
from inference import Predictor, evaluate
from preprocess import preprocess
from tests.support.helpers import ROOT
from trainer import train

SAMPLES = ROOT / "tests/data/formats"
each_version = pytest.mark.parametrize("sample", sorted(SAMPLES.glob("v*")), ids=lambda path: path.name)
each_model = pytest.mark.parametrize(
    "sample", [path.parent for path in sorted(SAMPLES.glob("v*/model"))], ids=lambda path: path.name
)


def raw_file(sample):
    """The rows that a sample was made from: its own, or else those that the samples share."""
    return sample / "raw.csv" if (sample / "raw.csv").exists() else SAMPLES / "raw.csv"


@pytest.mark.parametrize(
    "format", [DATASET_FORMAT, WORKFLOW_FORMAT, MODEL_FORMAT, CHECKPOINT_FORMAT], ids=lambda f: f.name
)
def test_every_version_has_a_sample(format):
    manifests = [json.loads(file.read_text()) for file in SAMPLES.glob(f"v*/**/{format.manifest_name}")]
    assert {manifest["format_version"] for manifest in manifests} == set(range(1, format.version + 1))


@each_model
def test_a_stored_model_scores_as_it_did(sample):
    recorded = json.loads((sample / "model/metrics.json").read_text())
    for data in (sample / "train", raw_file(sample)):
        found = evaluate(model_dir=sample / "model", data=data)
        for name in ("rows", "auc", "logloss"):
            assert found[name] == pytest.approx(recorded[name], abs=1e-6)


@each_model
def test_a_stored_model_scores_dicts_as_it_scored_its_rows(sample):
    rows = list(csv.DictReader(raw_file(sample).read_text().splitlines()))
    weight = Dataset.open(sample / "train").weight
    weights = [float(row[weight]) for row in rows] if weight else None
    found = log_loss(
        [int(row["clicked"]) for row in rows], Predictor(sample / "model").score(rows), sample_weight=weights
    )
    assert found == pytest.approx(
        json.loads((sample / "model/metrics.json").read_text())["logloss"], abs=1e-6
    )


@each_version
def test_a_stored_workflow_transforms_as_it_did(sample, tmp_path):
    preprocess(train=raw_file(sample), workflow=sample / "workflow", output=tmp_path, shuffle=False)
    rows = pq.read_table(tmp_path / "train/part_0.parquet")
    stored = pq.read_table(sample / "train/part_0.parquet").to_pydict()
    assert rows.to_pydict() == {
        name: values if isinstance(values[0], list) else pytest.approx(values, abs=1e-6)
        for name, values in stored.items()
    }
    assert Dataset.open(tmp_path / "train").provenance == Dataset.open(sample / "train").provenance


@each_version
def test_a_stored_dataset_trains(sample, tmp_path):
    data = sample / "train"
    assert train(train_data=data, valid_data=data, model_dir=tmp_path, max_iter=1, hidden=[2])["rows"] == 48
    assert (tmp_path / "workflow/workflow.json").exists()


def test_a_stored_dataset_keeps_its_weight_and_negative_rate():
    data = Dataset.open(SAMPLES / "v2-weights/downsampled")
    assert (data.weight, data.negative_rate) == ("user", 0.5)


@pytest.mark.parametrize("stored", sorted(SAMPLES.glob("v*/checkpoints")), ids=lambda path: path.parent.name)
def test_a_stored_checkpoint_resumes(stored, tmp_path, capsys):
    data = stored.parent / "train"
    settings = {"train_data": data, "valid_data": data, "hidden": [2], "dim": 2, "per_gpu_batch_size": 8}
    settings.update(max_iter=9, eval_interval=2, keep="best", lr=0.01)
    if stored.parent.name == "v2-average":
        settings.update(ema_decay=0.9, embedding_l2=0.01)
    shutil.copytree(stored, tmp_path / "resumed/checkpoints")
    for name in ("resumed", "unbroken"):
        train(**settings, model_dir=tmp_path / name)
    assert capsys.readouterr().err.count("resuming from") == 1
    resumed, unbroken = (SavedModel.find(tmp_path / name).weights() for name in ("resumed", "unbroken"))
    assert resumed.dense == pytest.approx(unbroken.dense, abs=1e-5)
    assert resumed.tables[0].vectors == pytest.approx(unbroken.tables[0].vectors, abs=1e-5)


def test_stored_labels_keep_their_tasks_weights_and_gaps(tmp_path):
    sample = SAMPLES / "several-labels"
    recorded = json.loads((sample / "model/metrics.json").read_text())
    for data in (sample / "train", sample / "raw.csv"):
        found = evaluate(model_dir=sample / "model", data=data)
        for name in ("labelled_rows/buy", "logloss/click", "logloss/buy", "rmse/spend"):
            assert found[name] == pytest.approx(recorded[name], rel=1e-5)
    data = sample / "train"
    assert Dataset.open(data).schema().known_after == {"buy": "click", "spend": "buy"}
    train(train_data=data, valid_data=data, init_from=sample / "model", model_dir=tmp_path, max_iter=1)
    assert [node.layer.label_weights for node in SavedModel.find(tmp_path).graph.losses] == [
        (1, 0.5),
        (pytest.approx(0.1),),
    ]
