"""A path that can't be followed or read gets one line with the cause."""

import os
import shutil
import subprocess
import sys

import pytest

from ctrforge import ModelError
from inference import Predictor

COMMANDS = {
    "train --model_dir": "train -t {data}/train -v {data}/valid --max_iter 1 --model_dir {path}",
    "train --checkpoint_dir": "train -t {data}/train -v {data}/valid --model_dir m --checkpoint_dir {path}",
    "train --init_from": "train -t {data}/train -v {data}/valid --model_dir m --init_from {path}",
    "train --train_data": "train -t {path} -v {data}/valid --model_dir m",
    "train --config": "train --config {path}/run.yaml",
    "preprocess --train": "preprocess --train {path} --label label --output out",
    "preprocess --output": "preprocess --train {raw}/valid.tsv --preset criteo --output {path}",
    "preprocess --workflow": "preprocess --train {raw}/valid.tsv --workflow {path} --output out",
    "evaluate --model_dir": "evaluate --model_dir {path} --data {data}/valid",
    "evaluate --data": "evaluate --model_dir {model} --data {path}",
    "predict --output": "predict --model_dir {model} --data {data}/valid --output {path}/scores.csv",
    "export --model_dir": "export --model_dir {path} --output m.onnx",
    "generate --output": "generate --rows 5 --output {path}",
    "doctor --output": "doctor --output {path}",
}


@pytest.fixture
def words(raw, data, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, path: [
        word.format(raw=raw, data=data, model=model, path=path) for word in COMMANDS[name].split()
    ]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_loop_of_links_is_named(cli, words, name, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    cli(*words(name, "loop")).refused("loop", "links form a loop")
    assert os.listdir(tmp_path) == ["loop"]


@pytest.mark.parametrize("name", ["train --model_dir", "evaluate --model_dir", "generate --output"])
def test_a_name_that_is_too_long_is_named(cli, words, name):
    cli(*words(name, "x" * 300)).refused("name is too long")


def test_python_gets_the_error_class_of_what_it_asked_for(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ModelError, match="links form a loop"):
        Predictor(tmp_path / "loop")


@pytest.fixture
def as_a_user():
    """Runs a command in a process that obeys file permissions, as root's processes don't."""
    prefix = []
    if os.geteuid() == 0:
        prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all"]
        if not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode:
            pytest.skip("root reads every folder, and can't give up that right here")
    return lambda words: subprocess.run(
        [*prefix, sys.executable, "-m", "ctrforge", *words], capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path", "locked", "mode"),
    [
        ("evaluate --model_dir", "model", "model", 0o000),
        ("evaluate --model_dir", "model", "model/deepfm0_sparse_0.model", 0o000),
        ("evaluate --model_dir", "data", "data", 0o100),
        ("evaluate --data", "data/valid", "data", 0o600),
        ("train --train_data", "data/train", "data/train", 0o000),
        ("train --model_dir", "model", "model", 0o300),
        ("preprocess --output", "data", "data/train", 0o000),
        ("preprocess --workflow", "data", "data/workflow", 0o000),
    ],
)
def test_an_unreadable_folder_is_named(as_a_user, words, own_model, own_data, name, path, locked, mode):
    os.chmod(locked, mode)
    try:
        result = as_a_user(words(name, path))
    finally:
        os.chmod(locked, 0o700)
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    line = result.stderr.splitlines()[-1]
    assert line.startswith("error: ")
    assert path in line
    assert "Permission denied" in line


@pytest.mark.slow
def test_a_write_protected_file_is_not_replaced(as_a_user, words, tmp_path):
    file = tmp_path / "clicks.tsv"
    file.write_text("the user's")
    file.chmod(0o444)
    result = as_a_user(words("generate --output", file))
    assert (result.returncode, file.read_text()) == (2, "the user's")
    assert "is write-protected" in result.stderr


@pytest.mark.slow
def test_a_copied_dataset_may_list_its_files_in_an_unreadable_folder(as_a_user, words, own_data, tmp_path):
    private = tmp_path / "private"
    private.mkdir(mode=0)
    (own_data / "valid/list.txt").write_text(f"1\n{private}/part_0.parquet\n")
    result = as_a_user(words("evaluate --data", own_data / "valid/list.txt"))
    private.rmdir()
    assert result.returncode == 0, result.stderr
