"""The module's public names, made from hugectr-api.json, which was read from HugeCTR's pybind sources.

Each call is checked against its signatures. The simulation then gets every argument by name, with defaults
filled in, enum members as their names and floats rounded to float32. A class that only holds parameters
becomes a namespace of its arguments.
"""

import enum
import json
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

from . import _faults
from ._process import RELEASE, WrongCall, calls

API = json.loads(Path(__file__).with_name("hugectr-api.json").read_text())["releases"][RELEASE]
_RETURNED_CLASSES = {
    "CreateSolver": "Solver",
    "CreateOptimizer": "OptParamsPy",
    "CreateInferenceSession": "InferenceSession",
    "get_learning_rate_scheduler": "LearningRateScheduler",
}
_PYTHON_TYPES = {"str": [str], "bool": [bool], "int": [int], "uint": [int], "float": [int, float]}
_classes = {}


class _Instance:
    """An object of one of the module's classes. `_inner` is the simulation's own object."""


def _fits(value, kind):
    if kind is None:
        return True
    if match := re.fullmatch(r"(list|tuple|dict)\[(.*)\]", kind):
        container, inner = match.groups()
        if type(value).__name__ != container:
            return False
        if container == "dict":
            return all(_fits(pair, f"tuple[{inner}]") for pair in value.items())
        if container == "tuple":
            return len(value) == 2 and all(map(_fits, value, inner.split(", ")))
        return all(_fits(item, inner) for item in value)
    if isinstance(value, _Instance | enum.Enum):
        return type(value).__name__ == kind
    limits = {"int": range(-(2**63), 2**63), "uint": range(2**64)}
    return type(value) in _PYTHON_TYPES.get(kind, []) and (kind not in limits or value in limits[kind])


def _match(name, signatures, positional, named):
    """The first signature that fits, and the given arguments by name."""
    for signature in signatures:
        arguments = {argument["name"]: argument for argument in signature["args"]}
        given = dict(zip(arguments, positional, strict=False))
        if len(given) == len(positional) and set(named) <= set(arguments) - set(given):
            given.update(named)
            complete = all(key in given for key, argument in arguments.items() if argument["required"])
            if complete and all(_fits(value, arguments[key].get("type")) for key, value in given.items()):
                return arguments, given
    raise WrongCall(f"{name}{positional}{named} fits no signature")


def _plain(value, kind=None):
    if isinstance(value, _Instance):
        return value._inner
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, dict):
        return {_plain(key): item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, "float" if kind == "list[float]" else None) for item in value]
    return float(np.float32(value)) if kind == "float" else value


def default_of(argument):
    value, kind = argument["default"], argument.get("default_kind")
    if kind == "enum":
        return value.partition(".")[2]
    if kind == "enum_keyed_dict":
        return {key.partition(".")[2]: item for key, item in value.items()}
    return None if kind else _plain(value, argument.get("type"))


def _call(name, signatures, simulation, positional, named):
    arguments, given = _match(name, signatures, positional, named)
    calls.append((name, given))
    values = {
        key: _plain(given[key], argument.get("type")) if key in given else default_of(argument)
        for key, argument in arguments.items()
    }
    with np.errstate(all="ignore"):  # a GPU makes NaN in silence
        result = _faults.run(name, lambda: simulation(**values))
    if name not in _RETURNED_CLASSES:
        return result
    instance = object.__new__(_classes[_RETURNED_CLASSES[name]])
    instance._inner = result
    return instance


def _function(name, signatures, simulation):
    return lambda *positional, **named: _call(name, signatures, simulation, positional, named)


def _method(name, signatures):
    def method(self, *positional, **named):
        if not hasattr(self._inner, name):
            raise NotImplementedError(f"the stand-in does not simulate {type(self).__name__}.{name}")
        return _call(name, signatures, getattr(self._inner, name), positional, named)

    return method


def _class(name, description, simulation):
    def construct(self, *positional, **named):
        self._inner = _call(name, description["constructors"], simulation, positional, named)

    members = {key: _method(key, signatures) for key, signatures in description["methods"].items()}
    for key in description["attributes"]:
        members[key] = property(lambda self, key=key: getattr(self._inner, key))
    _classes[name] = type(name, (_Instance,), {**members, "__init__": construct})
    return _classes[name]


def export(package, simulations):
    """Gives the package the release's names. `simulations` maps some of them to what does their work."""

    def place(path):
        parent, _, name = path.rpartition(".")
        if parent not in sys.modules:
            sys.modules[parent] = ModuleType(parent)
            setattr(package, parent.partition(".")[2], sys.modules[parent])
        return sys.modules[parent], name

    for path, description in API["enums"].items():
        module, name = place(path)
        setattr(module, name, enum.Enum(name, description["members"]))
    for path, description in API["classes"].items():
        module, name = place(path)
        setattr(module, name, _class(name, description, simulations.get(name, SimpleNamespace)))
    for path, description in API["functions"].items():
        module, name = place(path)
        setattr(
            module, name, _function(name, description["overloads"], simulations.get(name, SimpleNamespace))
        )
