"""Calls into `hugectr`, described as data, so that they can be either executed or printed as a script."""

import functools
import keyword
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Attribute:
    """An attribute of the `hugectr` module, such as the enum member `Layer_t.ReLU`."""

    path: str


@dataclass(frozen=True)
class Variable:
    """The result of an earlier call, referred to by its name in the script."""

    name: str


@dataclass(frozen=True)
class Call:
    """A call of a `hugectr` function or class, with keyword arguments."""

    path: str
    arguments: Mapping[str, Any]


def make(value: Any, hugectr: ModuleType, variables: Mapping[str, Any]) -> Any:
    """Evaluates a described value with the real module, executing any calls within it."""
    if isinstance(value, Attribute):
        return functools.reduce(getattr, value.path.split("."), hugectr)
    if isinstance(value, Variable):
        return variables[value.name]
    if isinstance(value, Call):
        arguments = {name: make(item, hugectr, variables) for name, item in value.arguments.items()}
        return make(Attribute(value.path), hugectr, variables)(**arguments)
    if isinstance(value, Mapping):
        return {make(key, hugectr, variables): item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(make(item, hugectr, variables) for item in value)
    return _plain(value)


def source(value: Any, indent: str = "") -> str:
    """The Python source of a described value. Text goes through `repr`, so no path can become code."""
    if isinstance(value, Attribute):
        return f"hugectr.{value.path}"
    if isinstance(value, Variable):
        return value.name
    if isinstance(value, Call):
        return f"hugectr.{value.path}({argument_source(value.arguments, indent)})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{source(key)}: {source(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(source(item, indent) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return repr(_plain(value))


def argument_source(arguments: Mapping[str, Any], indent: str = "") -> str:
    """The Python source of keyword arguments, one to a line."""
    inner, lines = indent + "    ", []
    for name, value in arguments.items():
        text = source(value, inner)
        lines.append(
            f"{inner}**{{{name!r}: {text}}}," if keyword.iskeyword(name) else f"{inner}{name}={text},"
        )
    return "\n".join(["", *lines, indent])


def _plain(value: Any) -> Any:
    """Converts a numpy number to Python's int or float, and leaves any other value alone."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)
