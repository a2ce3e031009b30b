"""A program written against a release keeps working. Each folder here records one release: never edit one."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.release import record
from tests.support.helpers import ROOT
from trainer import train
from trainer.settings import TrainSettings

each_release = pytest.mark.parametrize(
    "release",
    [file.parent for file in Path(__file__).parent.glob("*/flags.json")],
    ids=lambda path: path.name,
)


# Settings that now follow from other settings unless they are given, and so default to None.
DERIVED = {("vertex.submit_preprocess", "disk_size_gb")}


def recorded(release, part):
    return json.loads((release / f"{part}.json").read_text())


def positional(parameters):
    return [name for name, (kind, _) in parameters.items() if kind.startswith("POSITIONAL")]


@each_release
def test_every_public_name_takes_the_arguments_that_it_took(release):
    now = record.signatures()
    for name, then in recorded(release, "signatures").items():
        then |= {key: [then[key][0], "None"] for key in then if (name, key) in DERIVED}
        assert {parameter: now[name].get(parameter) for parameter in then} == then, name
        assert positional(now[name])[: len(positional(then))] == positional(then), name
        added = {
            kind
            for parameter, (kind, default) in now[name].items()
            if parameter not in then and default == "required"
        }
        assert added <= {"VAR_KEYWORD", "VAR_POSITIONAL"}, name


@each_release
def test_every_command_has_the_flags_and_choices_that_it_had(release):
    now = record.flags()
    for command, flags in recorded(release, "flags").items():
        for flag, choices in flags.items():
            assert set(choices) <= set(now[command][flag]), f"{command} {flag}"


@each_release
def test_a_seed_gives_the_fingerprints_and_weights_that_it_gave(release, tmp_path):
    fingerprints, weights = record.seeded_results(tmp_path)
    assert fingerprints == recorded(release, "fingerprints")
    with np.load(release / "weights.npz") as then:
        for name in then:
            # Processors with other vector widths round their sums differently.
            np.testing.assert_allclose(weights[name], then[name], atol=2e-5, err_msg=name)


def test_a_models_argument_keeps_its_flag_beside_a_later_setting_of_that_name(cli, data, tmp_path):
    released = (ROOT / "tests/release/efb23db/flags.json").read_text()
    later = [option.name for option in TrainSettings.options() if f'"--{option.name}"' not in released]
    assert "weight_decay" in later
    (tmp_path / "mine.py").write_text(
        "from ctrforge.graph import linear\n"
        f"def mine(x, {', '.join(f'{name}=None' for name in later)}):\n"
        f"    assert set([{', '.join(later)}]) == {{'own'}}\n"
        "    return linear(x.dense, 1)"
    )
    settings = {
        "train_data": data / "train",
        "valid_data": data / "valid",
        "model": f"{tmp_path}/mine.py:mine",
    }
    settings.update(dict.fromkeys(later, "own"), dry_run=True)
    assert train(**settings)["engine"] == "embedded"
    assert cli("train", *(f"--{name}={value}" for name, value in settings.items())).code == 0
