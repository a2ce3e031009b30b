import contextlib
import itertools
import json
import os
import socket
import sys
from pathlib import Path

import pytest

from ctrforge import OutputError
from ctrforge.data.generator import generate
from ctrforge.io import bucket as objects
from ctrforge.io import mirror
from ctrforge.io.folder import StoredFolder
from ctrforge.io.paths import local_path
from ctrforge.io.staging import replacing
from ctrforge.store.model import MODEL_FORMAT
from inference import evaluate
from preprocess import preprocess
from tests.offline import network_guard
from tests.support.helpers import contents, weight_files
from trainer import train


def test_the_guard_refuses_a_port_that_was_not_opened(offline):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(network_guard.Refused):
            socket.create_connection(server.getsockname())
        Path(os.environ[network_guard.RECORD]).write_text("")
        offline(server.getsockname()[1])
        socket.create_connection(server.getsockname()).close()


@pytest.mark.slow
def test_the_whole_job_runs_on_a_bucket_and_gives_the_local_files(bucket, small, model, tmp_path):
    assert generate(rows=4000, seed=1, output=bucket / "raw/train.tsv")["output"] == bucket / "raw/train.tsv"
    generate(rows=1111, seed=2, output=bucket / "raw/valid.tsv")
    raw = {name: bucket / f"raw/{name}.tsv" for name in ("train", "valid")}
    made = preprocess(**raw, output=bucket / "data", preset="criteo")
    assert made["train"] == bucket / "data/train"
    assert (
        bucket.read("data/train/_file_list.txt").split()[1].decode()
        == f"/gcs/{bucket.name}/data/train/part_0.parquet"
    )

    folders = {"train_data": made["train"], "valid_data": made["valid"] + "/_file_list.txt"}
    result = train(**{**small, **folders}, model_dir=bucket / "model/")
    assert result["model_dir"] == bucket / "model"
    assert bucket.names("model/") == sorted(contents(model))
    assert weight_files(bucket.get("model", tmp_path)) == weight_files(model)
    assert evaluate(model_dir=bucket / "model", data=raw["valid"])["auc"] == pytest.approx(result["auc"])


def test_what_others_put_in_a_bucket_opens(bucket, cli, data, own_model, tmp_path):
    expected = evaluate(model_dir=own_model, data=data / "valid")["auc"]
    (own_model / "manifest.json").unlink()
    bucket.put(own_model, "bare")
    bucket.put(data, "data")
    bucket.write("data/validation", b"shares a prefix with data/valid")
    bucket.write("lists/valid.txt", f"1\n/gcs/{bucket.name}/data/valid/part_0.parquet\n".encode())
    for listed in ("data/valid", "lists/valid.txt"):
        bucket.write(
            "config.json", json.dumps({"model_dir": bucket / "bare", "data": bucket / listed}).encode()
        )
        assert cli("evaluate", "--config", bucket / "config.json", "--json").json["auc"] == expected


@pytest.mark.slow
def test_a_run_resumes_from_a_bucket_and_a_snapshot_there_is_a_model(bucket, small, data, model, tmp_path):
    settings = {**small, "model_dir": bucket / "model", "snapshot_interval": 20}
    train(**{**settings, "max_iter": 20})
    snapshot = bucket / "model/checkpoints/snapshot-00000020"
    assert evaluate(model_dir=snapshot, data=data / "valid")["rows"] == 1111
    train(**settings)
    stored = weight_files(bucket.get("model", tmp_path))
    assert {name: stored[name] for name in weight_files(model)} == weight_files(model)


def test_a_changed_or_deleted_object_is_seen(bucket, tmp_path):
    bucket.write("a/file", b"one")
    assert mirror.fetch(local_path(bucket / "a/file")).read_bytes() == b"one"
    bucket.write("a/file", b"two")
    assert mirror.fetch(local_path(bucket / "a/file")).read_bytes() == b"two"
    objects.delete(f"{bucket.name}/a/file")
    assert not local_path(bucket / "a").exists()


@pytest.mark.slow
def test_a_lost_connection_at_any_call_leaves_the_old_or_the_new_content(bucket, monkeypatch, tmp_path):
    old, new = {"a": b"old a", "gone": b"old"}, {"a": b"new a", "sub/b": b"new b"}

    def write(name, files):
        with replacing(local_path(bucket / name), MODEL_FORMAT, owner="the test") as staging:
            for file, content in files.items():
                (staging.path / file).parent.mkdir(exist_ok=True)
                (staging.path / file).write_bytes(content)
            staging.commit({})

    def limited(function, calls, allowed):
        def call(*arguments):
            if next(calls) >= allowed:
                raise OutputError("lost")
            return function(*arguments)

        return call

    seen = []
    for allowed in range(17):
        write(str(allowed), old)
        with monkeypatch.context() as patch:
            calls = itertools.count()
            for name in ("upload", "copy", "delete"):
                patch.setattr(objects, name, limited(getattr(objects, name), calls, allowed))
            with contextlib.suppress(OutputError):
                write(str(allowed), new)
        # Another machine's view: a copy of the objects as they stand.
        elsewhere = bucket.put(bucket.get(str(allowed), tmp_path / str(allowed)), f"copy{allowed}")
        files = StoredFolder.open(local_path(elsewhere), MODEL_FORMAT).verified_files()
        seen.append({name: file.read_bytes() for name, file in files.items()})
        write(f"copy{allowed}", old)
        assert bucket.names(f"copy{allowed}/") == ["a", "gone", "manifest.json"]
    changes = seen.index(new)
    assert changes
    assert seen == [old] * changes + [new] * (len(seen) - changes)


@pytest.mark.slow
def test_a_checkpoint_whose_upload_and_removal_both_failed_is_no_obstacle(
    bucket, small, narrow_data, monkeypatch
):
    folders = {"train_data": narrow_data / "train", "valid_data": narrow_data / "valid"}
    settings = {**small, **folders, "model_dir": bucket / "model", "max_iter": 2, "snapshot_interval": 2}

    def failing(function, ending):
        def call(*arguments):
            if "snapshot" in arguments[-1] and arguments[-1].endswith(ending):
                raise OutputError("lost")
            return function(*arguments)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(objects, "upload", failing(objects.upload, "state/dense"))
        patch.setattr(objects, "delete", failing(objects.delete, "emb_vector"))
        assert train(**settings)["steps"] == 2
    assert "model/checkpoints/snapshot-00000002/manifest.json" not in bucket.names("")
    assert train(**settings, restart=True)["steps"] == 2
    assert "model/checkpoints/snapshot-00000002/manifest.json" in bucket.names("")


def test_messages_name_the_bucket(bucket, cli, data):
    valid = ["-v", data / "valid"]
    cli("train", "-t", bucket / "absent", *valid).refused(f"{bucket / 'absent'} does not exist")
    cli("train", "-t", "gs://b/../x", *valid).refused("no place in a bucket")
    cli("train", "-t", "s3://b/x", *valid).refused("can't be reached")


@pytest.mark.parametrize("flag", ["--model_dir", "--checkpoint_dir", "--tensorboard_dir"])
def test_a_bucket_that_cant_be_written_fails_before_training(flag, bucket, cli, data, tmp_path):
    folders = ["-t", data / "train", "-v", data / "valid", "--model_dir", tmp_path / "model"]
    outcome = cli("train", *folders, flag, "gs://no-such-bucket/out", "--display_interval", 1)
    outcome.refused("gs://no-such-bucket/out", "can't be written")
    assert " loss " not in outcome.err


def test_a_mounted_bucket_needs_no_gcsfs(cli, data, offline, monkeypatch, tmp_path):
    (tmp_path / "mounted").mkdir()
    monkeypatch.setenv("CTRFORGE_BUCKET_MOUNT", str(tmp_path))
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    command = ["train", "-t", data / "train", "-v", data / "valid", "-i", 1, "--hidden", 2]
    monkeypatch.setenv("AIP_MODEL_DIR", "gs://mounted/job/model/")
    assert cli(*command).code == 0
    assert (tmp_path / "mounted/job/model/manifest.json").exists()
    monkeypatch.setenv("AIP_MODEL_DIR", "gs://unmounted/job/model/")
    cli(*command).refused("needs the `gcs` extra")
