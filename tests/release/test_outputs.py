"""No command deletes or replaces a file that it did not write, or one of its own inputs."""

import fcntl
import itertools
import json
import os
import shutil
import stat
import subprocess

import pytest

from ctrforge import OutputError
from ctrforge.engines.embedded.learner import EmbeddedLearner
from ctrforge.io import mirror
from ctrforge.store.model import SavedModel
from tests.support.helpers import GOLDEN, contents
from tests.support.launching import as_flags
from tests.support.studies import ranged, write_study
from trainer import train


def put(file, text="the user's"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def mode_of(file):
    return stat.S_IMODE(file.stat().st_mode)


@pytest.fixture
def short(small):
    return {**small, "max_iter": 2, "preflight": False}


@pytest.fixture
def refused(cli, tmp_path):
    """Runs a command that must be refused with a message, and must leave every file as it was."""

    def run(words, *fragments):
        before = contents(tmp_path)
        outcome = cli(*words)
        outcome.refused(*fragments)
        assert "validation" not in outcome.err
        assert contents(tmp_path) == before

    return run


@pytest.mark.parametrize("text", ["notes", '{"event": "start", "time": 1, "user": 7}\n'])
def test_the_users_event_log_in_the_checkpoint_folder_is_refused(refused, short, text, tmp_path):
    put(tmp_path / "logs/events.jsonl", text)
    flags = as_flags({**short, "model_dir": tmp_path / "model", "checkpoint_dir": tmp_path / "logs"})
    refused(["train", *flags], "logs/events.jsonl is not the event log of a run")


def test_another_model_is_no_checkpoint_folder(refused, short, own_model, tmp_path):
    flags = as_flags({**short, "model_dir": tmp_path / "next", "checkpoint_dir": own_model})
    refused(["train", *flags], "events.jsonl is part of the model")


def test_a_config_and_metrics_in_the_model_folder_are_refused(refused, short, tmp_path):
    config = put(tmp_path / "deepfm.json", '{"seed": 1}')
    put(tmp_path / "metrics.json")
    refused(
        ["train", *as_flags(short), "--config", config, "--model_dir", tmp_path], "deepfm.json, metrics.json"
    )


def test_a_config_that_was_saved_over_an_earlier_models_file_is_refused(refused, short, own_model):
    config = put(own_model / "deepfm.json", '{"seed": 1}')
    words = ["train", *as_flags(short), "--config", config, "--model_dir", own_model]
    refused(words, "--config", "would be lost")


@pytest.mark.parametrize(
    "name", ["manifest.json", "events.jsonl", "deepfm_dense_0.model", "deepfm0_sparse_0.model/key"]
)
def test_any_file_of_the_users_with_a_models_name_is_refused(refused, short, name, tmp_path):
    put(tmp_path / name)
    refused(["train", *as_flags(short), "--model_dir", tmp_path], name, "would be lost")


def test_a_file_added_to_an_earlier_model_is_refused_only_if_it_is_in_the_way(refused, short, own_model):
    added = [put(own_model / name) for name in ("profile/trace.json", "other.json", ".probe")]
    words = ["train", *as_flags(short), "--model_dir", own_model]
    refused([*words, "--profile"], "profile/trace.json")
    refused([*words, "--model_name", "other"], "other.json")
    assert train(**short, model_dir=own_model)["steps"] == 2
    assert {file.read_text() for file in added} == {"the user's"}


def test_a_file_that_appears_during_training_costs_neither_it_nor_the_model(short, monkeypatch, tmp_path):
    def validate(learner, real=EmbeddedLearner.validate):
        put(tmp_path / "model/metrics.json")
        return real(learner)

    monkeypatch.setattr(EmbeddedLearner, "validate", validate)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(OutputError, match="would be lost: metrics.json.*The trained model is in"):
        train(**short, model_dir=tmp_path / "model")
    assert (tmp_path / "model/metrics.json").read_text() == "the user's"
    assert SavedModel.find(next(tmp_path.glob("ctrforge-model-*"))).has_workflow


@pytest.mark.parametrize("damage", [lambda text: text[:200], lambda text: text.replace("deepfm", "other", 1)])
def test_a_model_with_a_damaged_manifest_can_be_trained_again(short, own_model, damage):
    file = own_model / "manifest.json"
    file.write_text(damage(file.read_text()))
    train(**short, model_dir=own_model)
    assert SavedModel.find(own_model).folder.manifest["settings"]["max_iter"] == 2


def test_the_users_files_among_checkpoints_stay(refused, short, tmp_path):
    folder = tmp_path / "checkpoints"
    theirs = [put(folder / "step-00000007" / name, '{"epoch": 1}') for name in ("checkpoint.json", "weights")]
    train(**short, model_dir=tmp_path, snapshot_interval=2)
    assert all(file.exists() for file in theirs)

    put(folder / "snapshot-00000002/report.html")
    refused(["train", *as_flags(short), "--model_dir", tmp_path, "--restart"], "report.html")
    (folder / "snapshot-00000002").rename(folder / "step-00000002")
    train(**short, model_dir=tmp_path)
    assert list(contents(folder / "step-00000002")) == ["report.html"]


@pytest.mark.parametrize("moves", [1, 4, 35, 37, 39])  # the model has 35 files, and its results three
def test_a_rerun_finishes_an_interrupted_save(cli, short, own_model, moves, monkeypatch):
    def move(file, target, real=mirror.move, count=itertools.count()):  # noqa: B008
        if next(count) == moves:
            raise KeyboardInterrupt
        real(file, target)

    words = ["train", *as_flags(short), "--model_dir", own_model, "--json"]
    with monkeypatch.context() as patch:
        patch.setattr(mirror, "move", move)
        assert cli(*words).code == 130
    assert list(own_model.glob(".incoming-*/manifest.json"))
    monkeypatch.delattr(EmbeddedLearner, "train")
    result = cli(*words).json
    assert not list(own_model.glob(".*"))
    assert SavedModel.find(own_model).folder.verified_files()
    assert json.loads((own_model / "metrics.json").read_text()).items() <= result.items()


def test_preprocess_keeps_its_inputs_and_the_users_files(refused, cli, own_data, raw, tmp_path):
    part = own_data / "train/part_0.parquet"
    refused(["preprocess", "--train", part, "--label", "label", "--output", own_data], part, "is an input")
    words = ["preprocess", "--train", raw / "valid.tsv", "--workflow", own_data, "--output", own_data]
    mine = put(own_data / "train/part_1.parquet")
    refused([*words, "--output_files", 2], "would be lost: part_1.parquet")
    assert cli(*words, "--json").json["train_rows"] == 1111
    assert mine.read_text() == "the user's"


def test_an_export_keeps_the_users_files_and_its_own_workflow(refused, cli, model, raw, tmp_path):
    words = ["export", "--model_dir", model, "--output", tmp_path / "m.onnx"]
    assert cli(*words).code == 0
    mine = put(tmp_path / "m.assets/weights.bin")
    assert cli(*words).code == 0
    assert mine.read_text() == "the user's"
    refused(
        ["preprocess", "--train", raw / "valid.tsv", "--preset", "criteo", "--output", tmp_path / "m.assets"],
        "is part of the export",
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("data/train/part_0.parquet", "dataset"),
        ("data/workflow/categories/0.C1.parquet", "workflow"),
        ("model/workflow/categories/0.C1.parquet", "model"),
        ("nvtabular/part_0.parquet", "dataset"),
        ("link.parquet", "dataset"),
    ],
)
def test_an_output_file_is_no_part_of_a_stored_folder(
    refused, model, own_model, own_data, name, kind, tmp_path
):
    shutil.copytree(GOLDEN / "multihot/valid", tmp_path / "nvtabular")
    (tmp_path / "link.parquet").symlink_to(own_data / "train/part_0.parquet")
    output = ["--output", tmp_path / name]
    refused(["predict", "--model_dir", model, "--data", own_data / "valid", *output], f"part of the {kind}")
    refused(["generate", "--rows", 5, *output], f"part of the {kind}")


def test_an_output_is_not_the_config_or_the_study(refused, short, tmp_path):
    config = put(tmp_path / "doctor.json", '{"seed": 1}')
    refused(["generate", "--rows", 5, "--config", config, "--output", config], "is also the --config file")
    refused(["doctor", "--output", tmp_path], "doctor.json is not a report of the doctor's")
    study = shutil.move(write_study(tmp_path, ranged("lr", 0.001, 0.1)), tmp_path / "study.json")
    data = ["-t", short["train_data"], "-v", short["valid_data"]]
    words = ["tune", "--study", study, "--output", tmp_path, "--max_trial_count", 1, "--", *data]
    refused(words, "study.json is not the record of a study")


def test_replaced_files_keep_their_mode(cli, short, own_model, data, tmp_path):
    private = [put(tmp_path / "scores.csv"), own_model / "deepfm_dense_0.model", own_model / "manifest.json"]
    for file in private:
        file.chmod(0o600)
    train(**short, model_dir=own_model)
    assert (
        cli("predict", "--model_dir", own_model, "--data", data / "valid", "--output", private[0]).code == 0
    )
    assert private[0].read_text().startswith('"score"')
    assert list(map(mode_of, private)) == [0o600] * 3


def test_a_killed_writers_draft_is_cleared_but_a_live_ones_stays(cli, model, data, tmp_path):
    ended = [subprocess.Popen(["true"]) for _ in range(2)]
    dead, in_a_container = (
        put(tmp_path / f".a[1].csv.{process.wait() or process.pid}.draft") for process in ended
    )
    staying = [
        in_a_container,
        put(tmp_path / f".a[1].csv.{os.getppid()}.draft"),
        put(tmp_path / ".a[1].csv.my.draft"),
    ]
    output = tmp_path / "a[1].csv"
    with open(in_a_container) as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        assert cli("predict", "--model_dir", model, "--data", data / "valid", "--output", output).code == 0
    assert not dead.exists()
    assert set(tmp_path.iterdir()) == {output, *staying}
