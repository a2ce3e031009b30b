"""A stand-in for NVIDIA's module: it checks each call against a release's bindings, then lets compat do it.

hugectr-api.json was read from HugeCTR's pybind sources. The stand-in has two of the real one's faults:
`graph_to_json` drops `projection_dim`, and saving into a used folder is unsafe.
"""

import json
import re
from enum import Enum
from pathlib import Path

from ctrforge.compat import api

RELEASES = json.loads((Path(__file__).parent / "standins/hugectr/hugectr-api.json").read_text())["releases"]
RETURNED = {
    "CreateSolver": "Solver",
    "CreateOptimizer": "OptParamsPy",
    "CreateInferenceSession": "InferenceSession",
}


class WrongCall(AssertionError):
    pass


def fits(value, kind):
    if kind is None:
        return True
    if match := re.fullmatch(r"(list|tuple|dict)\[(.*)\]", kind):
        container, inner = match.groups()
        if type(value).__name__ != container:
            return False
        if container == "dict":
            return all(
                fits(k, inner.split(", ")[0]) and fits(v, inner.split(", ")[1]) for k, v in value.items()
            )
        if container == "tuple":
            return len(value) == 2 and all(map(fits, value, inner.split(", ")))
        return all(fits(item, inner) for item in value)
    if isinstance(value, Checked):
        return value._kind.endswith(f".{kind}")
    if isinstance(value, Enum):
        return type(value).__name__ == kind
    accepted = {"str": [str], "bool": [bool], "int": [int], "uint": [int], "float": [int, float]}.get(
        kind, []
    )
    return type(value) in accepted and (kind != "uint" or value >= 0)


def check(name, signatures, positional, named):
    for signature in signatures:
        arguments = {argument["name"]: argument for argument in signature["args"]}
        given = dict(zip(arguments, positional, strict=False))
        if len(given) == len(positional) and set(named) <= set(arguments) - set(given):
            given.update(named)
            complete = all(key in given for key, argument in arguments.items() if argument["required"])
            if complete and all(fits(value, arguments[key].get("type")) for key, value in given.items()):
                return
    raise WrongCall(f"{name}{positional}{named} fits no signature")


def bare(value):
    if isinstance(value, list | tuple):
        return type(value)(map(bare, value))
    return value._real if isinstance(value, Checked) else value


class Checked:
    """The module, one of its enums, or an object that it returned."""

    def __init__(self, release, calls, kind="hugectr", real=api):
        self._release, self._calls, self._kind, self._real = release, calls, kind, real

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        release, path = RELEASES[self._release], f"{self._kind}.{name}"
        own = release["classes"].get(self._kind, {})
        if name in release["enums"].get(self._kind, {}).get("members", ()) or name in own.get(
            "attributes", ()
        ):
            return getattr(self._real, name)
        if name in own.get("methods", ()):
            is_scheduler = name == "get_learning_rate_scheduler"
            return self._callable(
                name, own["methods"][name], is_scheduler and "hugectr.LearningRateScheduler"
            )
        if path in release["functions"]:
            return self._callable(
                name, release["functions"][path]["overloads"], f"{self._kind}.{RETURNED[name]}"
            )
        if path in release["classes"]:
            return self._callable(name, release["classes"][path]["constructors"], path)
        if path in release["enums"] or any(known.startswith(f"{path}.") for known in release["classes"]):
            return Checked(self._release, self._calls, path, getattr(self._real, name))
        raise AttributeError(f"{self._release} has no {path}")

    def _callable(self, name, signatures, result_kind):
        def call(*positional, **named):
            check(name, signatures, positional, named)
            self._calls.append((name, named))
            if name == "save_params_to_files" and self._calls.wants_fresh_folders:
                assert not any(Path(named["prefix"]).parent.iterdir())
            result = getattr(self._real, name)(*bare(positional), **{k: bare(v) for k, v in named.items()})
            if name == "graph_to_json":
                file = Path(named["graph_config_file"])
                file.write_text(re.sub(r',\s*"projection_dim": \d+', "", file.read_text()))
            return Checked(self._release, self._calls, result_kind, result) if result_kind else result

        return call


class Calls(list):
    wants_fresh_folders = True

    def of(self, name):
        return [named for called, named in self if called == name]
