"""Calls into `hugectr` as data, which can be made or written out as Python."""

import functools
import keyword
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Member:
    """An attribute of the module, such as `Layer_t.ReLU`."""

    path: str


@dataclass(frozen=True)
class Variable:
    name: str


@dataclass(frozen=True)
class Call:
    path: str
    arguments: Mapping[str, Any]


def make(value: Any, hugectr: ModuleType, variables: Mapping[str, Any]) -> Any:
    if isinstance(value, Member):
        return functools.reduce(getattr, value.path.split("."), hugectr)
    if isinstance(value, Variable):
        return variables[value.name]
    if isinstance(value, Call):
        arguments = {name: make(item, hugectr, variables) for name, item in value.arguments.items()}
        return make(Member(value.path), hugectr, variables)(**arguments)
    if isinstance(value, Mapping):
        return {make(key, hugectr, variables): item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(make(item, hugectr, variables) for item in value)
    return _plain(value)


def source(value: Any, indent: str = "") -> str:
    """Text goes through `repr`, so that no path or name can become code."""
    if isinstance(value, Member):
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
    inner, lines = indent + "    ", []
    for name, value in arguments.items():
        text = source(value, inner)
        lines.append(
            f"{inner}**{{{name!r}: {text}}}," if keyword.iskeyword(name) else f"{inner}{name}={text},"
        )
    return "\n".join(["", *lines, indent])


def _plain(value: Any) -> Any:
    """numpy's numbers as Python's."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)
