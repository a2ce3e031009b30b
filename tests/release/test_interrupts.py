"""Ctrl-C while a command starts gives one line, and leaves nothing behind."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(sys.executable).with_name("ctrforge")
# Like some C extensions, this import turns KeyboardInterrupt into another error.
INTERRUPTING = """
import signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)

class Finder:
    def find_spec(self, name, *details):
        if name == {module!r}:
            sys.meta_path.remove(self)
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("initialization failed") from None

sys.meta_path.insert(0, Finder())
"""


@pytest.fixture
def interrupted(tmp_path_factory, tmp_path):
    """Runs a command, which gets Ctrl-C when it begins to import a module."""

    def run(module, *command):
        folder = tmp_path_factory.mktemp("site")
        (folder / "sitecustomize.py").write_text(INTERRUPTING.format(module=module))
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": path}
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)

    return run


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("ctrforge.cli", [SCRIPT, "--help"]),
        ("numpy", [SCRIPT, "train"]),
        ("numpy", [SCRIPT.with_name("ctrforge-entrypoint"), "train"]),
        ("numpy", [sys.executable, "-m", "ctrforge", "preprocess"]),
        ("numpy", [sys.executable, "-u", "-m", "trainer.task", "--lr", "1"]),
        ("numpy", [sys.executable, "-minference.evaluate"]),
    ],
)
def test_ctrl_c_during_the_imports(interrupted, module, command):
    result = interrupted(module, *command)
    assert (result.returncode, result.stderr) == (130, "interrupted\n")


def test_ctrl_c_while_pytorch_is_imported_removes_the_draft(interrupted, model, data, tmp_path):
    flags = ["--model_dir", model, "--data", data / "valid", "--output", "scores.csv", "--device", "cpu"]
    result = interrupted("torch.version", SCRIPT, "predict", *flags)
    assert (result.returncode, result.stderr) == (130, "interrupted\n")
    assert not os.listdir(tmp_path)


def test_a_program_that_imports_ctrforge_keeps_its_keyboard_interrupt(interrupted, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("import ctrforge, numpy")
    result = interrupted("numpy", sys.executable, "-m", "mine.task", "trainer.task")
    assert "ImportError: initialization failed" in result.stderr
