"""The documented examples run, and the documented names are the real ones."""

import importlib
import re
import shlex
import shutil

import pytest

from ctrforge.data.generator import GenerateSettings
from inference.evaluation import EvaluateSettings
from preprocess.job import PreprocessSettings
from tests.helpers import ROOT
from trainer.settings import TrainSettings

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_examples_run(page, cli, raw, own_data, own_model, tmp_path, monkeypatch):
    shutil.copytree(raw, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for number, (language, code) in enumerate(blocks(page)):
        commands = [
            shlex.split(line, comments=True) for line in code.splitlines() if line.startswith("ctrforge ")
        ]
        if language == "python":
            exec(code, {})
            (tmp_path / f"example{number}.py").write_text(code)
            for name in re.findall(r"^def (\w+)\(x: Inputs", code, re.MULTILINE):
                folders = ["-t", own_data / "train", "-v", own_data / "valid", "--model_dir", "own"]
                commands.append(["ctrforge", "train", *folders, "--model", f"example{number}.py:{name}"])
        for command in commands:
            outcome = cli(*command[1:], *(["-i", 2] if command[1] == "train" else []))
            assert outcome.code == 0, outcome.err


@pytest.mark.parametrize(
    ("settings", "page"),
    [
        (GenerateSettings, "preprocessing.md"),
        (PreprocessSettings, "preprocessing.md"),
        (TrainSettings, "training.md"),
        (EvaluateSettings, "evaluation.md"),
    ],
)
def test_every_flag_is_documented(settings, page):
    documented = set(re.findall(r"--\w+", PAGES[page].read_text()))
    assert {option.flag for option in settings.options() if not option.python_only} <= documented


@pytest.mark.parametrize(
    "module",
    ["ctrforge", "ctrforge.data", "ctrforge.graph", "ctrforge.models", "inference", "preprocess", "trainer"],
)
def test_every_public_name_is_documented(module):
    documented = set(re.findall(r"`(\w+)", PAGES["python.md"].read_text() + PAGES["models.md"].read_text()))
    assert set(importlib.import_module(module).__all__) <= documented


def test_links_lead_somewhere():
    for page in PAGES.values():
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
