"""Work whose output lies on a bucket mount."""

import errno
import os
import signal
import tempfile
import threading

import pytest

from benchmarks import slow_mount
from ctrforge import OutputError
from ctrforge.engines.embedded.learner import EmbeddedLearner
from ctrforge.io import staging
from ctrforge.io.scratch import local_scratch
from ctrforge.store.model import SavedModel
from inference import evaluate
from preprocess import preprocess
from preprocess.execution import shuffle
from tests.support.helpers import contents, events, weight_files
from trainer import train
from trainer.trackers import log_file


@pytest.fixture(autouse=True)
def local_disk(monkeypatch, tmp_path):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


@pytest.fixture
def fuse(monkeypatch, tmp_path):
    """A real mount, which counts what crosses it."""
    mounting = slow_mount.mounted(tmp_path)
    try:
        mount = mounting.__enter__()
    except OSError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("CTRFORGE_BUCKET_MOUNT", str(mount))
    yield mount
    mounting.__exit__(None, None, None)


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """A plain folder that ctrforge takes for a mounted bucket."""
    (tmp_path / "gcs/bucket").mkdir(parents=True)
    monkeypatch.setenv("CTRFORGE_BUCKET_MOUNT", str(tmp_path / "gcs"))
    return tmp_path / "gcs/bucket"


def size(folder):
    return sum(map(len, contents(folder).values()))


def test_preprocessing_uploads_only_its_output(fuse, raw, local_disk, monkeypatch, tmp_path):
    monkeypatch.setattr(shuffle, "BYTES_IN_MEMORY", 100_000)
    preprocess(train=raw / "train.tsv", valid_fraction=0.1, output="gs://bucket/data", preset="criteo")
    assert slow_mount.count(fuse, "uploaded") == pytest.approx(size(tmp_path / "objects"), abs=10)
    assert not any(local_disk.iterdir())


def test_training_uploads_each_file_once_and_reads_none_back(fuse, small, local_disk, tmp_path):
    folders = {f"{name}_dir": f"gs://bucket/{name}" for name in ("model", "checkpoint", "tensorboard")}
    train(**{**small, "hidden": [400]}, **folders, snapshot_interval=20, display_interval=1)
    objects = tmp_path / "objects/bucket"
    for saved in ("model", "checkpoint/snapshot-00000020"):
        assert "deepfm_dense_0.model" in SavedModel.find(objects / saved).folder.verified_files()
    # Beyond what stays, the manifest, the metrics and the logs are written twice.
    twice = size(objects / "tensorboard") + sum(
        (objects / "model" / name).stat().st_size
        for name in ("manifest.json", "metrics.json", "events.jsonl")
    )
    assert size(objects) <= slow_mount.count(fuse, "uploaded") <= size(objects) + twice
    # Only manifests are read, and together they are smaller than one file of weights.
    assert slow_mount.count(fuse, "downloaded") < (objects / "model/deepfm_dense_0.model").stat().st_size
    assert not any(local_disk.iterdir())


def test_training_goes_on_during_an_upload_and_sigterm_waits_for_it(folder, small, data, model, monkeypatch):
    settings = {**small, "model_dir": "gs://bucket/model", "checkpoint_minutes": 1e-9}
    released, steps = threading.Event(), []

    def link_file(source, target, real=staging.link_file):
        assert released.wait(60)
        real(source, target)

    def step(self, count, real=EmbeddedLearner.train):
        steps.append(count)
        if sum(steps) == 24:
            assert not list(folder.rglob("manifest.json"))
            signal.raise_signal(signal.SIGTERM)
            released.set()
        return real(self, count)

    with monkeypatch.context() as patch:
        patch.setattr(staging, "link_file", link_file)
        patch.setattr(EmbeddedLearner, "train", step)
        with pytest.raises(SystemExit, match="143"):
            train(**settings)
    first, last = sorted(folder.glob("model/checkpoints/step-*"))
    assert (first.name, last.name) == ("step-00000001", "step-00000024")
    assert '"best_step": 0' in (first / "checkpoint.json").read_text()
    assert evaluate(model_dir=first, data=data / "valid")["rows"] == 1111
    train(**settings)
    assert weight_files(folder / "model") == weight_files(model)
    assert [event["step"] for event in events(folder / "model", "validation")] == [10, 20, 30]


def test_a_failed_upload_costs_that_checkpoint(folder, small, monkeypatch, capsys):
    def link_file(source, target, real=staging.link_file):
        if "snapshot-00000010" in str(target):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        real(source, target)

    monkeypatch.setattr(staging, "link_file", link_file)
    assert train(**small, model_dir="gs://bucket/model", snapshot_interval=10)["steps"] == 30
    assert "warning: no checkpoint was saved at step 10" in capsys.readouterr().err
    assert sorted(os.listdir(folder / "model/checkpoints")) == ["snapshot-00000020", "snapshot-00000030"]


def test_the_models_upload_outlasts_an_outage(folder, small, model, monkeypatch, capsys):
    outages = iter([True, True])

    def commit(self, content, real=staging.Staging.commit):
        if next(outages, False):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(self, content)

    monkeypatch.setattr("trainer.saving.model_writer.RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(staging.Staging, "commit", commit)
    train(**small, model_dir="gs://bucket/model")
    assert capsys.readouterr().err.count("warning: uploading the model failed") == 2
    assert weight_files(folder / "model") == weight_files(model)


def test_a_log_in_a_bucket_is_uploaded_on_a_timer_and_outlives_a_failed_upload(folder, monkeypatch):
    waiting = log_file.LogFile(folder / "waiting", b"start ")
    waiting.append(b"more")
    assert (folder / "waiting").read_bytes() == b"start "
    waiting.close()
    assert (folder / "waiting").read_bytes() == b"start more"

    attempts, uploaded = [], threading.Event()

    def write(self, real=log_file.LogFile._write):
        attempts.append(threading.current_thread())
        if len(attempts) == 1:
            raise OSError("lost")
        real(self)
        if (folder / "timed").read_bytes() == b"start more":
            uploaded.set()

    monkeypatch.setattr(log_file, "UPLOAD_SECONDS", 0.2)
    monkeypatch.setattr(log_file.LogFile, "_write", write)
    timed = log_file.LogFile(folder / "timed", b"start ")
    timed.content += b"more"
    assert uploaded.wait(60)
    assert threading.current_thread() not in attempts
    with pytest.raises(OSError, match="lost"):
        timed.append(b" and the end")
    timed.close()
    assert (folder / "timed").read_bytes() == b"start more and the end"


def test_a_job_clears_what_an_earlier_job_left_in_its_output(folder, raw, monkeypatch):
    settings = {"train": raw / "valid.tsv", "output": "gs://bucket/data", "preset": "criteo"}
    with monkeypatch.context() as patch:
        patch.setenv("CLOUD_ML_JOB_ID", "111")
        patch.setattr("socket.gethostname", lambda: "killed")
        patch.setattr("ctrforge.io.mirror.discard", lambda folder: None)
        patch.setattr("preprocess.job.commit_together", lambda *arguments: None)
        preprocess(**settings)
    assert list(folder.glob("data/train/.incoming-*/part_0.parquet"))
    monkeypatch.setenv("CLOUD_ML_JOB_ID", "222")
    preprocess(**settings)
    assert not list(folder.rglob(".incoming-*"))


def test_local_scratch_clears_a_killed_processes_but_not_a_live_ones(local_disk):
    (local_disk / "ctrforge-scratch-killed").mkdir()
    (local_disk / "ctrforge-scratch-killed/pile").touch()
    with local_scratch() as first:
        (first / "pile").touch()
        with local_scratch() as second:
            assert set(local_disk.iterdir()) == {first, second}


def test_a_full_local_disk_is_not_blamed_on_the_bucket(folder, raw, local_disk, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("preprocess.job.shuffled", full)
    with pytest.raises(OutputError, match=f"{local_disk} is full.*--disk_size_gb"):
        preprocess(train=raw / "valid.tsv", output="gs://bucket/data", preset="criteo")
