"""`docker run trainer --gpus [[0,1,2,3]]` trains on the default data, or prints the line that would work."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from ctrforge.container import default_data, entrypoint
from ctrforge.container.default_data import with_default_data
from ctrforge.runtime import docker_run
from tests import standins
from tests.conftest import Outcome

DOCKER = (
    'docker run --gpus all --ipc=host --cap-add SYS_NICE --ulimit memlock=-1 -v "$PWD:/workspace" trainer'
)
BRIEF = ["--device", "cpu", "-i", "2", "--hidden", "4"]


@pytest.fixture
def container(tmp_path, monkeypatch, capsys):
    """A function that runs the entrypoint in this process, with `tmp_path` as its working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(docker_run, "_entrypoint_arguments", None)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    monkeypatch.setattr("ctrforge.cli.tune_gc", lambda: None)
    monkeypatch.setattr("ctrforge.cli.skip_pandas", lambda: None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(
        default_data, "_CRITEO_FILE_LISTS", (f"{tmp_path}/_train.txt", f"{tmp_path}/_test.txt")
    )

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["ctrforge-entrypoint", *map(str, words)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            entrypoint.main()
        return Outcome(ending.value.code, *capsys.readouterr())

    return run


def suggested(log):
    (line,) = [line.strip() for line in log.splitlines() if line.startswith("  docker run")]
    return line


def test_the_working_folders_data_is_trained_on_and_the_model_goes_beside_it(container, own_data, tmp_path):
    assert container(*BRIEF, "--json").json["model_dir"] == "model"
    assert json.loads((tmp_path / "model/metrics.json").read_text())["rows"] == 1111


def test_the_criteo_file_lists_come_second(container, data, tmp_path):
    folder = shutil.copytree(data / "train", tmp_path, dirs_exist_ok=True)
    (folder / "_manifest.json").unlink()
    for name in ("_train.txt", "_test.txt"):
        (folder / name).write_text(f"1\n{folder}/part_0.parquet\n")
    assert container("train", *BRIEF, "--model_dir=m", "--json").json["rows"] == 4000
    assert with_default_data([]) == [f"--train_data={folder}/_train.txt", f"--valid_data={folder}/_test.txt"]
    shutil.copytree(data, tmp_path / "data")
    assert with_default_data([])[0] == "--train_data=data/train"


def test_what_the_user_or_vertex_ai_names_wins(container, own_data, tmp_path, monkeypatch):
    defaults = ["--train_data=data/train", "--valid_data=data/valid"]
    (tmp_path / "data.yaml").write_text("train-data: a\nvalid_data: b\n")
    (tmp_path / "output.yaml").write_text("model_dir: m\n")
    for flags in (["-t", "a"], ["--valid-data=b"], ["--config", "data.yaml"], ["--help"]):
        assert with_default_data(flags) == flags
    for flags in (["--model-dir", "m"], ["--config", "output.yaml"]):
        assert with_default_data(flags) == [*defaults, *flags]
    container("--config", "absent.yaml").refused("absent.yaml can't be read")
    monkeypatch.setenv("AIP_MODEL_DIR", "gs://bucket/model")
    assert with_default_data([]) == defaults


def test_without_data_the_line_has_the_users_own_arguments(container, monkeypatch):
    words = ["--gpus", "[[0,1,2,3]]", "--run_name", "it's $(mine); *"]
    outcome = container(*words)
    outcome.refused("data/train and data/valid")
    line = suggested(outcome.err)
    assert line.startswith(f"{DOCKER} --gpus '[[0,1,2,3]]'")
    echoed = subprocess.check_output(["sh", "-c", f'docker() {{ printf "%s\\n" "$@"; }}; {line}'], text=True)
    assert echoed.splitlines()[-5:] == ["trainer", *words]

    monkeypatch.setenv("CTRFORGE_IMAGE", "mine:2")
    assert suggested(container("--device=cpu").err) == 'docker run -v "$PWD:/workspace" mine:2 --device=cpu'
    assert "usage: ctrforge train" in container().out


def test_without_a_gpu_every_command_prints_the_line(container, own_data, own_model):
    scoring = ["--model_dir", "model", "--data", "data/valid", "--device", "cuda"]
    for words in (["--gpus", "[[0,1,2,3]]"], ["evaluate", *scoring], ["predict", *scoring, "--output=s.csv"]):
        outcome = container(*words)
        outcome.refused("needs GPU")
        assert suggested(outcome.err) == f"{DOCKER} {shlex.join(words)}"
    assert container("--gpus", "[[0,1,2,3]]", "--dry_run").code == 0


def test_no_line_is_printed_in_a_job_or_outside_the_entrypoint(container, cli, data, monkeypatch):
    flags = ["-t", data / "train", "-v", data / "valid", "--gpus", "[[0]]"]
    outcomes = [cli("train", *flags)]
    monkeypatch.setenv("CLOUD_ML_JOB_ID", "1")
    monkeypatch.setattr("ctrforge.cli.log_python_faults", lambda: None)
    outcomes += [container(*flags), container("--gpus", "[[0]]")]
    assert [outcome.code for outcome in outcomes] == [2, 2, 2]
    assert not any("docker run" in outcome.err for outcome in outcomes)


@pytest.fixture
def nvidias_image(own_data, own_model, tmp_path):
    """A function that runs the entrypoint with HugeCTR, but with neither PyTorch nor a GPU."""

    def run(*words, first_on_path=""):
        script = (
            "import sys; sys.modules['torch'] = None; from ctrforge.container.entrypoint import main; main()"
        )
        environment = {**standins.environment(gpus=0), "TMPDIR": str(tmp_path)}
        environment["PYTHONPATH"] = os.pathsep.join([first_on_path, environment["PYTHONPATH"]])
        command = [sys.executable, "-c", script, *words]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert "pip install" not in done.stderr
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run


@pytest.mark.slow
def test_nvidias_image_asks_for_a_gpu_and_never_for_pytorch(nvidias_image):
    for words in (["--gpus", "[[0,1,2,3]]"], ["evaluate", "--model_dir=model", "--data=data/valid"]):
        outcome = nvidias_image(*words)
        outcome.refused("HugeCTR needs", "GPU")
        assert suggested(outcome.err) == f"{DOCKER} {shlex.join(words)}"
    assert f"{DOCKER} doctor --engine=hugectr\n" in nvidias_image("doctor", "--engine=hugectr").out
    nvidias_image("--device", "cpu").refused("Use the portable image")
    assert "vvgpu=[[0, 1, 2, 3]]" in nvidias_image("--gpus", "[[0,1,2,3]]", "--dry_run").out


def test_a_hugectr_that_cant_load_the_driver_asks_for_a_gpu(nvidias_image, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/hugectr.py").write_text(
        "raise ImportError('libcuda.so.1: cannot open shared object file')"
    )
    outcome = nvidias_image("--gpus", "[[0]]", first_on_path=str(tmp_path / "lib"))
    outcome.refused("HugeCTR needs a GPU", "libcuda.so.1")
    assert suggested(outcome.err) == f"{DOCKER} --gpus '[[0]]'"
