"""A stored file that was edited is refused, whether this release or the first one wrote it."""

import json
import shutil

import pytest

from ctrforge import ModelError
from ctrforge.store.model import SavedModel
from inference import export
from tests.inference.test_export import example_scores
from tests.support.helpers import ROOT, rewrite_column

FIRST_RELEASE = ROOT / "tests/data/formats/v1"
RAW = FIRST_RELEASE.parent / "raw.csv"


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def shift_a_mean(workflow):
    scales = [
        step["scale"] for feature in workflow["features"] for step in feature["steps"] if "scale" in step
    ]
    scales[0]["mean"] += 1


def grow_a_slot(manifest):
    manifest["slot_sizes"][0] += 1
    manifest["schema"]["sparse"][0][0]["size"] += 1


def swap_two_columns(manifest):
    first, second = manifest["schema"]["sparse"][0][:2]
    first["name"], second["name"] = second["name"], first["name"]


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FIRST_RELEASE, tmp_path / "old")


@pytest.mark.parametrize("change", [shift_a_mean, lambda workflow: workflow.update(decimal="comma")])
def test_an_edited_workflow_is_refused(cli, own_data, raw, change, tmp_path):
    edit(own_data / "workflow/workflow.json", change)
    message = "workflow.json has been edited"
    cli("preprocess", "--workflow", own_data, "--train", raw / "valid.tsv", "--output", tmp_path).refused(
        message
    )
    cli("train", "-t", own_data / "train", "-v", own_data / "valid", "--model_dir", tmp_path / "m").refused(
        message
    )


def test_an_edited_workflow_of_the_first_release_is_refused(cli, old, tmp_path):
    edit(old / "workflow/workflow.json", shift_a_mean)
    message = "workflow.json has been edited"
    cli("preprocess", "--workflow", old, "--train", RAW, "--output", tmp_path / "out").refused(message)
    cli("train", "-t", old / "train", "-v", old / "train", "--model_dir", tmp_path / "m").refused(message)


@pytest.mark.parametrize("change", [grow_a_slot, swap_two_columns])
def test_an_edited_model_manifest_is_refused(cli, own_model, old, data, change):
    for model in (own_model, old / "model", old / "checkpoints/snapshot-00000005"):
        edit(model / "manifest.json", change)
        cli("evaluate", "--model_dir", model, "--data", data / "valid").refused(
            "manifest.json has been edited"
        )


def test_a_manifest_without_a_checksum_is_checked_against_its_run(own_model):
    edit(own_model / "manifest.json", lambda manifest: manifest.pop("checksum"))
    assert SavedModel.find(own_model).folder.lacks_checksum
    edit(own_model / "manifest.json", lambda manifest: manifest["schema"]["dense"].reverse())
    with pytest.raises(ModelError, match="manifest.json has been edited"):
        SavedModel.find(own_model)


def test_reformatting_a_manifest_is_no_edit(own_model, model):
    file = own_model / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent="\t", sort_keys=True))
    assert SavedModel.find(own_model).schema == SavedModel.find(model).schema


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("_manifest.json", '"rows": 1111', '"task": "regression", "rows": 1111'),
        ("_metadata.json", '"index": 39', '"index": 38'),
        ("schema.pbtxt", "max: ", "max: 1"),
    ],
)
def test_an_edited_description_of_a_dataset_is_refused(cli, model, own_data, name, before, after):
    file = own_data / "valid" / name
    file.write_text(file.read_text().replace(before, after, 1))
    cli("evaluate", "--model_dir", model, "--data", own_data / "valid").refused(file, "damaged")


def test_a_rewritten_data_file_is_read_with_a_warning(cli, model, own_data):
    rewrite_column(own_data / "valid/part_0.parquet", "label", lambda labels: labels[::-1])
    outcome = cli("evaluate", "--model_dir", model, "--data", own_data / "valid", "--json")
    assert outcome.json["rows"] == 1111
    assert "changed after preprocessing: part_0.parquet" in outcome.err


def test_the_onnx_example_refuses_an_edited_workflow(tmp_path, capsys):
    export(model_dir=FIRST_RELEASE / "model", output=tmp_path / "m.onnx")
    edit(tmp_path / "m.assets/workflow/workflow.json", shift_a_mean)
    with pytest.raises(ValueError, match="workflow.json has been edited"):
        example_scores(tmp_path / "m.onnx", RAW, capsys)
