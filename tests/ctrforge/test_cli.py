"""What every command shows in --help, how it answers a wrong name, and where it refuses to run."""

import inspect
import re
import shlex
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from ctrforge import SettingsError
from ctrforge.cli import Group, main
from ctrforge.data import generate
from ctrforge.data.generator import GenerateSettings
from preprocess import preprocess
from trainer import train


def all_commands():
    for entry_point in distribution("ctrforge").entry_points.select(group="ctrforge.commands"):
        command = entry_point.load()
        yield from command.commands if isinstance(command, Group) else [command]


each_command = pytest.mark.parametrize("command", list(all_commands()), ids=lambda command: command.name)


@pytest.fixture
def help_of(capsys):
    def read(name):
        with pytest.raises(SystemExit, match="0"):
            main([*name.split(), "--help"])
        return capsys.readouterr().out

    return read


@each_command
def test_every_option_has_a_group_and_a_phrase_of_help(command):
    options = command.settings.options()
    assert [option.name for option in options if not option.group and not option.python_only] == []
    assert [option.name for option in options if len(option.help.split()) < 3] == []


@each_command
def test_help_ends_with_an_example_whose_flags_parse(command, help_of):
    shown = help_of(command.name).rpartition("\nExample:\n")[2]
    words = shlex.split(shown.replace("\\\n", ""))
    assert words == shlex.split(command.example)
    name = command.prog.split()
    assert words[: len(name)] == name
    values = command.read(words[len(name) :])
    values.pop("json", None)
    command.settings.from_values(values)


def test_help_leads_with_the_required_flags_and_ends_with_the_general_ones(help_of):
    text = help_of("train")
    assert re.match(r"usage: ctrforge train --train_data \S+ --valid_data \S+ \[FLAG\.\.\.\]\n", text)
    sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE))
    headings = list(sections)
    assert (headings[0], *headings[-2:]) == ("Required flags", "General flags", "Example")

    def flags(heading):
        return re.findall(
            r"^  (?:-\w(?: \S+)?(?: \[\S+ \.\.\.\])?, )?--(\w+)", sections[heading], re.MULTILINE
        )

    assert flags("Required flags") == ["train_data", "valid_data"]
    assert flags("General flags") == ["json", "config", "help"]
    position = {flag: number for number, heading in enumerate(headings[:-1]) for flag in flags(heading)}
    assert position["lr"] < position["engine"]
    assert flags(headings[position["dim"]]) == ["dim", "hidden", "dropout", "batch_norm"]


@pytest.mark.parametrize(
    ("command", "given", "meant"),
    [
        ("train", "--learning_rate", "--lr"),
        ("train", "--learning-rate", "--lr"),
        ("train", "--learningrate", "--lr"),
        ("train", "--epochs", "--num_epochs"),
        ("train", "--steps", "--max_iter"),
        ("train", "--max_steps", "--max_iter"),
        ("train", "--output_dir", "--model_dir"),
        ("train", "--embedding_dim", "--dim"),
        ("train --model gmf", "--embedding_dim", "--factors"),
        ("preprocess", "--output_dir", "--output"),
        ("preprocess", "--target_column", "--label"),
        ("evaluate", "--model", "--model_dir"),
    ],
)
def test_a_near_miss_is_pointed_to_its_flag(cli, command, given, meant):
    cli(*command.split(), given, 1).refused(f"Did you mean {meant}?")


def test_no_flag_is_proposed_that_the_command_lacks(cli):
    cli("generate", "--learning_rate", 1).refused("there is no flag --learning_rate. See")


def test_a_near_miss_is_pointed_to_its_setting_in_a_config_file_and_in_python(cli, tmp_path):
    (tmp_path / "run.yaml").write_text("epochs: 2\n")
    cli("train", "--config", tmp_path / "run.yaml").refused("Did you mean num_epochs?")
    with pytest.raises(SettingsError, match=r"Did you mean lr\?"):
        train(train_data="train", valid_data="valid", learning_rate=0.1)
    with pytest.raises(SettingsError, match=r"Did you mean label\?"):
        preprocess(train="rows.csv", output=tmp_path, target_column="click")


def test_pythons_help_has_each_arguments_type_and_meaning():
    signature = inspect.signature(generate)
    assert str(signature.parameters["seed"]) == "seed: int = 0"
    summary, _, arguments = inspect.getdoc(generate).partition("\n\nArguments:\n")
    assert summary.startswith("Writes a synthetic click log")
    assert arguments.splitlines() == [f"    {o.name}: {o.help}" for o in GenerateSettings.options()]


@pytest.fixture
def without_fcntl(tmp_path, monkeypatch):
    """Runs a command in which Python names another system and lacks fcntl, and returns its stderr."""
    # Given "win32", the standard library would look for Windows's own modules.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.platform = 'other'\nsys.modules['fcntl'] = None\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def run(*command):
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 1
        assert "fcntl" not in result.stderr
        return result.stderr.splitlines()

    return run


@pytest.mark.parametrize(
    "command",
    [[Path(sys.executable).with_name("ctrforge"), "train"], [sys.executable, "-m", "trainer.task"]],
    ids=["ctrforge", "trainer.task"],
)
def test_a_command_on_an_unsupported_system_prints_one_line_that_names_wsl(without_fcntl, command):
    (line,) = without_fcntl(*command)
    assert re.match("error: ctrforge runs on Linux and macOS.*WSL", line)


@pytest.mark.parametrize("package", ["ctrforge", "inference", "preprocess", "trainer", "vertex"])
def test_an_import_on_an_unsupported_system_names_wsl(without_fcntl, package):
    lines = without_fcntl(sys.executable, "-c", f"import {package}")
    assert re.match("ImportError: ctrforge runs on Linux and macOS.*WSL", lines[-1])
