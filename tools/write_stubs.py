"""Writes the packages' `__init__.pyi` stubs from their settings classes: `python -m tools.write_stubs`.

A public function such as `train` takes `**settings`, which tells a type checker nothing. Its stub has one
keyword parameter for each setting, typed as what a caller may pass before the value is converted.
"""

import importlib
import inspect
import re
import subprocess
import sys
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from ctrforge import models
from ctrforge.settings import REQUIRED, Option, is_sequence, union_members

ROOT = Path(__file__).parents[1]
COMMAND = "python -m tools.write_stubs"
PACKAGES = ("ctrforge.data", "inference", "preprocess", "trainer", "trainer.auto", "trainer.doctor", "vertex")

# Unused imports are removed afterwards.
_IMPORTS = """\
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, overload
"""
_PATH = "_Path: TypeAlias = str | PathLike[str]"
_TABLE = """\
class _DataFrame(Protocol):
    @property
    def columns(self) -> Any: ...

class _ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = ...) -> Any: ...

_Table: TypeAlias = _Path | _DataFrame | _ArrowStream"""

_TABLES = "_Table | Sequence[_Table]"
# What callers may pass to the settings whose declared type is Any, or a sequence of Any.
_ANY_SETTINGS = {
    "train": _TABLES,
    "valid": _TABLES,
    "data": _TABLES,
    "train_data": "_Path | Sequence[_Path]",
    "workflow": "_Path | Workflow | None",
    "model": "str | Callable[..., Any] | None",
    "positive": "str | float | Sequence[str | float]",
    "flags": "Sequence[_Path | float]",
}
# Any other sequence of Any holds names, such as those of columns.
_NAMES = "str | Sequence[str]"


def _hint_source(hint: Any) -> str:
    """The source text of a type hint, widened to any Sequence or Mapping where it names a tuple or dict."""
    if len(union_members(hint)) > 1:
        return " | ".join(map(_hint_source, union_members(hint)))
    arguments = typing.get_args(hint)
    if typing.get_origin(hint) is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if is_sequence(hint):
        return f"Sequence[{_hint_source(arguments[0])}]"
    if typing.get_origin(hint) is dict:
        return f"Mapping[{', '.join(map(_hint_source, arguments))}]"
    return {int: "int", float: "float", bool: "bool", str: "str", type(None): "None", Any: "Any"}[hint]


def _accepted_type(option: Option) -> str:
    """The source text of the type that a caller may pass for a setting."""
    declared = _hint_source(option.hint)
    if declared == "Any":
        return _ANY_SETTINGS[option.name]
    if declared == "Sequence[Any]":
        return _ANY_SETTINGS.get(option.name, _NAMES)
    if option.value_type is str and re.search("DIR|FILE|PATH", option.metavar or ""):
        return declared.replace("str", "_Path")
    return declared


def _parameter(option: Option) -> str:
    default = "" if option.default is REQUIRED else f" = {option.default!r}"
    return f"{option.name}: {_accepted_type(option)}{default}"


def _definition(name: str, parameters: Iterable[str]) -> str:
    return f"def {name}(*, {', '.join(parameters)}) -> dict[str, Any]: ..."


def _built_in_model_parameters() -> list[str]:
    """A parameter for each argument of any built-in model. Their defaults differ from model to model."""
    members: dict[str, dict[str, None]] = {}
    for model in (getattr(models, name) for name in models.__all__):
        hints = typing.get_type_hints(model)
        for name in list(inspect.signature(model).parameters)[1:]:
            members.setdefault(name, {}).update(dict.fromkeys(map(_hint_source, union_members(hints[name]))))
    return [f"{name}: {' | '.join(types)} = ..." for name, types in members.items()]


def _function_stub(name: str, function: Callable[..., Any]) -> str:
    """The stub of a function that `takes` has decorated."""
    options = vars(function)["settings_class"].options()
    if name != "train":
        return _definition(name, map(_parameter, options))
    # The built-in models' arguments are known. A model of the user's own may take any.
    settings = [_parameter(option) for option in options if option.name != "model"]
    built_in = f"model: Literal[{', '.join(map(repr, models.__all__))}] | None = None"
    overloads = [
        [*settings, built_in, *_built_in_model_parameters()],
        [*settings, "model: str | Callable[..., Any]", "**model_arguments: Any"],
    ]
    return "\n".join(f"@overload\n{_definition(name, parameters)}" for parameters in overloads)


def _ruff(file: Path, text: str, *arguments: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", "--stdin-filename", str(file)]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


def stub_file(package: str) -> Path:
    return ROOT.joinpath(*package.split("."), "__init__.pyi")


def stub_text(package: str) -> str:
    """The content that a package's stub should have."""
    module = importlib.import_module(package)
    imports = []
    functions = []
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, type(module)):  # once imported, inference.evaluate's module hides the function
            value = getattr(value, name)
        if "settings_class" in vars(value):
            functions.append(_function_stub(name, value))
        else:
            imports.append(f"from {value.__module__} import {name}")
    body = "\n".join(functions)
    if "Workflow" in body and "Workflow" not in module.__all__:
        imports.append("from preprocess import Workflow")
    aliases = [text for alias, text in (("_Path", _PATH), ("_Table", _TABLE)) if alias in body]
    header = f"# Generated from the settings classes by `{COMMAND}`. Don't edit this file."
    text = "\n\n".join([header, _IMPORTS, *imports, f"__all__ = {module.__all__!r}", *aliases, body]) + "\n"
    file = stub_file(package)
    return _ruff(file, _ruff(file, text, "check", "--fix-only", "--select", "F401,I"), "format")


if __name__ == "__main__":
    for package in PACKAGES:
        stub_file(package).write_text(stub_text(package))
