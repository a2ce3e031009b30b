import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from ctrforge.runtime.environment import usable_cores
from tests.support.helpers import ROOT

COMMANDS = [
    "auto",
    "generate",
    "preprocess",
    "train",
    "evaluate",
    "pipeline",
    "predict",
    "export",
    "run",
    "serve",
    "tune",
    "doctor",
    "vertex",
]


def test_imports_point_one_way():
    linter = Path(sys.executable).with_name("lint-imports")
    result = subprocess.run([linter, "--no-cache"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "9 kept, 0 broken" in result.stdout


@pytest.mark.parametrize("command", [*COMMANDS[:-1], "vertex tune"])
@pytest.mark.slow
def test_help_needs_no_pytorch_and_no_extra(command):
    absent = dict.fromkeys(["torch", "google", "distributed", "gcsfs", "optuna", "tensorboard"])
    script = f"import sys; sys.modules.update({absent}); from ctrforge.cli import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", script, *command.split(), "--help"], text=True)
    assert "--config" in printed


def test_the_command_lists_its_subcommands(cli):
    assert [line.split()[0] for line in cli("--help").out.splitlines()[2:]] == sorted(COMMANDS)
    cli("trian").refused("Did you mean train?")
    cli("train").refused("--train_data and --valid_data must be given")


def test_an_old_pyarrow_is_named(cli, data, monkeypatch):
    monkeypatch.setattr("pyarrow.__version__", "10.0.1")
    cli("train", "-t", data / "train", "-v", data / "valid").refused("pyarrow 10.0.1 is too old")


def test_a_containers_quota_caps_the_cores(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cores(tmp_path / "cpu.max") == 1
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert usable_cores(tmp_path / "cpu.max") == usable_cores(tmp_path / "absent") >= 1


@pytest.mark.slow
def test_the_job_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "demo")
    )
    install = [
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree(source)

    def modules(folder):
        packages = ("ctrforge", "inference", "preprocess", "trainer", "vertex")
        return {file.relative_to(folder) for package in packages for file in (folder / package).rglob("*.py")}

    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert modules(site) == modules(ROOT)
    for module in modules(ROOT):  # spares compiling the kernels again; numba goes by a source's time
        shutil.copystat(ROOT / module, site / module)
        for cached in (ROOT / module).parent.glob(f"__pycache__/{module.stem}.*.nb[ic]"):
            (site / cached.relative_to(ROOT)).parent.mkdir(exist_ok=True)
            shutil.copyfile(cached, site / cached.relative_to(ROOT))
    assert run(sys.executable, "-c", "import trainer; print(trainer.__file__)").startswith(str(site))
    for arguments in [
        "generate --rows 500 --output log.tsv",
        "preprocess --preset criteo --train log.tsv --valid log.tsv --output data",
        "train -t data/train -v data/valid --model_dir model -i 2 --hidden 4",
        "evaluate --model_dir model --data data/valid --json",
    ]:
        output = run(site / "bin/ctrforge", *arguments.split())
    assert json.loads(output)["rows"] == 500


@pytest.mark.slow
def test_the_notebook_runs_and_learns(tmp_path):
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    printed = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert float(printed.split()[1]) > 0.7
