"""Describes what a release promises, through its public interface alone.

To record a release, run this file with that release's checkout first on the path:

    PYTHONPATH=CHECKOUT python tests/release/record.py tests/release/COMMIT
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

MODULES = [
    "ctrforge",
    "ctrforge.data",
    "ctrforge.graph",
    "ctrforge.loader",
    "ctrforge.models",
    "inference",
    "preprocess",
    "trainer",
    "vertex",
]
COMMANDS = [
    *("generate", "preprocess", "train", "evaluate", "predict", "export", "run", "tune"),
    *(f"vertex {name}" for name in ("preprocess", "train", "tune", "status", "cancel")),
]
SMALL = {"hidden": [3], "dim": 2}
RUNS = {
    "deepfm": SMALL,
    "deepfm on the reference path": {**SMALL, "kernels": "reference"},
    "deepfm with momentum": {**SMALL, "optimizer": "momentum", "accumulate_batches": 2, "warmup_steps": 3},
    "dlrm": {"model": "dlrm", "dim": 2, "bottom": [3], "top": [3], "optimizer": "adagrad"},
    "dcn": {"model": "dcn", **SMALL, "optimizer": "sgd"},
    "wdl": {"model": "wdl", **SMALL, "update_type": "local"},
}


def _parameters(function):
    """Each parameter's kind and default, in order."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # an exception without a constructor of its own
        return {}
    return {
        p.name: [p.kind.name, "required" if p.default is p.empty else repr(p.default)] for p in parameters
    }


def signatures():
    """Of every public function, class and method. A property has no parameters."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = _parameters(value)
            for member, inner in inspect.getmembers(value) if inspect.isclass(value) else ():
                is_public = not member.startswith("_") or member in (
                    "__add__",
                    "__sub__",
                    "__mul__",
                    "__iter__",
                    "__len__",
                )
                if is_public and not hasattr(Exception, member):
                    found[f"{path}.{member}"] = _parameters(inner) if inspect.isfunction(inner) else {}
    return found


def flags():
    """For each command, every flag in its help, with the choices that it lists."""
    from ctrforge.cli import main

    found = {}
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        found[command] = {}
        for line in re.findall(r"^  (-\S+(?: \S+)*)", printed.getvalue(), re.MULTILINE):
            choices = re.search(r"[\w-]+(\|[\w-]+)+", line)
            for flag in re.findall(r"(?<![\w-])--?\w+", line):
                found[command][flag] = choices[0].split("|") if choices else []
    return found


def seeded_results(folder):
    """The workflows' fingerprints, and each run's dense weights and the vectors of its lowest keys."""
    from ctrforge.data import generate
    from preprocess import preprocess
    from trainer import train

    generate(rows=600, seed=3, output=folder / "log.tsv")
    fingerprints, weights = {}, {}
    roles = {"criteo-classic": {"preset": "criteo-classic"}, "criteo": {"preset": "criteo"}}
    for name, settings in roles.items():
        data = preprocess(train=folder / "log.tsv", valid_fraction=0.2, output=folder / name, **settings)
        fingerprints[name] = json.loads((folder / name / "workflow/workflow.json").read_text())["fingerprint"]
    table = Path(__file__).parents[1] / "data/formats/raw.csv"
    preprocess(train=table, label=table.read_text().partition(",")[0], output=folder / "inferred")
    fingerprints["inferred"] = json.loads((folder / "inferred/workflow/workflow.json").read_text())[
        "fingerprint"
    ]

    usual = {"train_data": data["train"], "valid_data": data["valid"], "model_name": "m", "device": "cpu"}
    usual |= {"per_gpu_batch_size": 64, "max_iter": 12, "lr": 0.01, "seed": 5, "keep": "last"}
    for name, settings in RUNS.items():
        train(**usual, **settings, model_dir=folder / name)
        keys = np.fromfile(folder / name / "m0_sparse_0.model/key", "<i8")
        vectors = np.fromfile(folder / name / "m0_sparse_0.model/emb_vector", "<f4").reshape(len(keys), -1)
        dense = np.fromfile(folder / name / "m_dense_0.model", "<f4")
        weights[name] = np.concatenate([dense, vectors[keys.argsort()[:100]].ravel()])
    return fingerprints, weights


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    with tempfile.TemporaryDirectory() as work:
        fingerprints, weights = seeded_results(Path(work))
    np.savez_compressed(target / "weights.npz", **weights)
    for part, content in {"signatures": signatures(), "flags": flags()}.items():
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in content.items())
        (target / f"{part}.json").write_text(f"{{\n{lines}\n}}\n")
    (target / "fingerprints.json").write_text(json.dumps(fingerprints, indent=2) + "\n")
