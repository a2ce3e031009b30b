"""The documented examples run, and the documented names are the real ones."""

import importlib
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile

import pytest

from ctrforge.compat.enums import ENUMS
from ctrforge.compat.run import RunSettings
from ctrforge.data.generator import GenerateSettings
from ctrforge.graph.layers.base import LAYER_TYPES
from inference.commands.evaluate import EvaluateSettings
from inference.commands.export import ExportSettings
from inference.commands.predict import PredictSettings
from inference.serving.settings import ServeSettings
from preprocess.settings import PreprocessSettings
from tests.support.funnel import funnel
from tests.support.helpers import ROOT
from tests.support.serving import serving
from trainer.auto.settings import AutoSettings
from trainer.doctor.settings import DoctorSettings
from trainer.settings import TrainSettings
from vertex.deployment.settings import DeploySettings, RegisterSettings, RollbackSettings
from vertex.jobs.settings import StatusSettings, TuneJobSettings
from vertex.pipeline.settings import PipelineSettings, ScheduleSettings, VertexPipelineSettings
from vertex.tuning.settings import TuneSettings

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != "walkthrough.md"])
@pytest.mark.slow
def test_examples_run(page, cli, raw, own_data, own_model, tmp_path, monkeypatch, offline):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copytree(raw, tmp_path, dirs_exist_ok=True)
    shutil.copy(raw / "valid.tsv", tmp_path / "tomorrow.tsv")
    ratings = (f"{n % 10},{n * 7 % 31},{1 + n % 5},{n}\n" for n in range(150))
    (tmp_path / "ratings.csv").write_text("".join(["user,item,rating,timestamp\n", *ratings]))
    funnel(600)[0].to_csv(tmp_path / "funnel.csv", index=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for number, (language, code) in enumerate(blocks(page)):
        lines = code.replace("\\\n", " ").splitlines()
        commands = [shlex.split(line, comments=True) for line in lines if line.startswith("ctrforge ")]
        if language == "yaml":
            (tmp_path / "cloud.yaml").write_text(code)
        if language == "python":
            exec(code, {})
            (tmp_path / f"example{number}.py").write_text(code)
            for name in re.findall(r"^def (\w+)\(x: Inputs", code, re.MULTILINE):
                folders = ["-t", own_data / "train", "-v", own_data / "valid", "--model_dir", "own"]
                commands.append(["ctrforge", "train", *folders, "--model", f"example{number}.py:{name}"])
        for command in commands:
            if command[1] == "vertex":
                command.insert(3, "--dry_run")
            if command[1] == "auto":
                command += ["--time_limit", "1"]
            outcome = cli(*command[1:], *(["-i", 2] if command[1] in ("train", "tune") else []))
            assert outcome.code == 0, outcome.err


@pytest.mark.slow
def test_the_walkthrough_gives_what_it_says(cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    outcomes = []
    for language, code in blocks("walkthrough.md"):
        for program, *words in map(shlex.split, code.splitlines() if language == "sh" else []):
            if program == "python":
                subprocess.run([sys.executable, *words], check=True)
            else:
                outcomes.append(cli(*words, "--json"))
                assert outcomes[-1].code == 0, outcomes[-1].err
    inferred, _, trained, evaluated, predicted, _, _, compared = outcomes

    quoted = re.findall(r"^    (\S.*)", PAGES["walkthrough.md"].read_text(), re.MULTILINE)
    assert set(quoted) <= {*(tmp_path / "week1.csv").read_text().splitlines(), *inferred.err.splitlines()}
    assert trained.json["auc"] == pytest.approx(0.79, abs=0.015)
    assert evaluated.json["calibration"] == pytest.approx(1, abs=0.15)
    assert "unseen values than validation had, in ad (33%" in predicted.err
    assert compared.json["auc"] == pytest.approx(0.77, abs=0.015)
    assert compared.json["baseline_auc"] == pytest.approx(0.75, abs=0.015)


def test_the_architecture_page_names_real_files():
    named = set(re.findall(r"`([\w/]+(?:/|\.py|\.md))`", PAGES["architecture.md"].read_text()))
    folders = ["ctrforge", "docs", "examples", "inference", "preprocess", "tests", "trainer", "vertex"]
    paths = [path.as_posix() for folder in folders for path in [ROOT / folder, *(ROOT / folder).rglob("*")]]
    assert len(named) > 40
    assert not [name for name in named if not any(path.endswith("/" + name.rstrip("/")) for path in paths)]


@pytest.mark.slow
def test_the_demo_learns(cli, tmp_path, capsys):
    """Its commands run in this process, on fewer rows and for the baseline alone."""
    demo = runpy.run_path(str(ROOT / "examples/demo.py"))["main"]
    smaller = {"generate": ["--rows", 10_000], "auto": ["--time_limit", 1]}
    demo.__globals__["ctrforge"] = lambda *words: cli(*words, *smaller.get(words[0], []), "--json").json
    demo(tmp_path)
    *summary, serve, curl = capsys.readouterr().out.splitlines()
    auc, best = map(float, re.findall(r"0\.\d+", " ".join(summary)))
    assert 0.6 < auc < best
    with serving(*shlex.split(serve)[2:], "--workers", 1) as server:
        status, reply = server.call("/predict", shlex.split(curl)[-1].encode())
    assert (status, len(reply["predictions"])) == (200, 1)


def test_the_pipeline_from_a_table_passes_a_dry_run(cli, tmp_path, monkeypatch, offline):
    monkeypatch.chdir(tmp_path)
    ((_, spec),) = blocks("pipelines.md")
    (tmp_path / "pipeline.yaml").write_text(spec)
    line = re.search(
        r"ctrforge (vertex pipeline --spec.*)", PAGES["pipelines.md"].read_text().replace("\\\n", "")
    )
    assert "pipelineSpec" in cli(*shlex.split(line[1]), "--dry_run", "--json").json


def test_the_workflow_in_yaml_runs(cli, tmp_path):
    text = re.search(r"written in YAML:\n\n(.*?)\n\n", PAGES["preprocessing.md"].read_text(), re.DOTALL)[1]
    (tmp_path / "recipe.yaml").write_text(text)
    (tmp_path / "rows.csv").write_text("click,user,item,price\n1,a,x,3\n0,b,x,\n0,a,y,5\n")
    outcome = cli(
        "preprocess",
        "--workflow",
        tmp_path / "recipe.yaml",
        "--train",
        tmp_path / "rows.csv",
        "--output",
        tmp_path,
    )
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize(
    ("settings", "pages"),
    [
        (GenerateSettings, ["preprocessing.md"]),
        (PreprocessSettings, ["preprocessing.md", "features.md", "input.md", "tasks.md"]),
        (
            TrainSettings,
            ["training.md", "distributed.md", "engine.md", "hugectr.md", "tasks.md", "labels.md"],
        ),
        (EvaluateSettings, ["evaluation.md", "hugectr.md"]),
        (PredictSettings, ["prediction.md", "hugectr.md"]),
        (ExportSettings, ["prediction.md"]),
        (ServeSettings, ["serving.md"]),
        (
            AutoSettings,
            [
                "auto.md",
                "preprocessing.md",
                "features.md",
                "input.md",
                "engine.md",
                "hugectr.md",
                "distributed.md",
                "training.md",
            ],
        ),
        (DoctorSettings, ["setup.md"]),
        (RunSettings, ["scripts.md"]),
        (TuneSettings, ["tuning.md"]),
        (TuneJobSettings, ["vertex.md", "tuning.md"]),
        (StatusSettings, ["vertex.md"]),
        *((settings, ["deployment.md"]) for settings in (RegisterSettings, DeploySettings, RollbackSettings)),
        *(
            (settings, ["pipelines.md"])
            for settings in (PipelineSettings, VertexPipelineSettings, ScheduleSettings)
        ),
    ],
)
def test_every_flag_is_documented(settings, pages):
    documented = {flag for page in pages for flag in re.findall(r"--\w+", PAGES[page].read_text())}
    assert {option.flag for option in settings.options() if not option.python_only} <= documented


def test_every_layer_that_scripts_can_use_is_listed():
    listed = set(re.findall(r"`(\w+)`", PAGES["scripts.md"].read_text()))
    in_hugectr = {name for name in LAYER_TYPES if hasattr(ENUMS["Layer_t"], name)}
    assert "ELU" in in_hugectr
    assert in_hugectr <= listed


@pytest.mark.parametrize(
    "module",
    [
        "ctrforge",
        "ctrforge.data",
        "ctrforge.graph",
        "ctrforge.loader",
        "ctrforge.models",
        "inference",
        "preprocess",
        "trainer",
        "trainer.auto",
        "trainer.doctor",
        "vertex",
    ],
)
def test_every_public_name_is_documented(module):
    documented = set(re.findall(r"`(\w+)", PAGES["python.md"].read_text() + PAGES["models.md"].read_text()))
    assert set(importlib.import_module(module).__all__) <= documented


def test_links_lead_somewhere():
    for page in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {target}#{anchor}"
