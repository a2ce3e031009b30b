"""Finds a model function, and reads its arguments from its signature."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import ctrforge
from ctrforge import models
from ctrforge.data.schema import Schema
from ctrforge.errors import CtrforgeError, GraphError, SettingsError, listing, suggestion
from ctrforge.graph.declare import Declaration, ModelFunction, declare
from ctrforge.settings import REQUIRED, Option, Untyped
from ctrforge.store.paths import local_path
from trainer.settings import TrainSettings

_OUR_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (ctrforge.__file__, __file__))


@dataclass(frozen=True)
class ModelSource:
    function: ModelFunction
    name: str

    @classmethod
    def find(cls, model: Any) -> "ModelSource":
        """`model` is a function, a built-in's name, `module:function` or `file.py:function`."""
        model = "deepfm" if model is None else model
        if callable(model):
            return cls(model, getattr(getattr(model, "func", model), "__name__", "model"))
        if model in models.__all__:
            return cls(getattr(models, model), model)
        location, _, name = str(model).rpartition(":")
        if not location or not name.isidentifier():
            raise SettingsError(
                f"--model must be {listing(models.__all__)}, package.module:function or file.py:function, "
                f"not {model!r}.{suggestion(str(model), models.__all__)}"
            )
        module = _import(location)
        if not callable(getattr(module, name, None)):
            raise SettingsError(
                f"--model: {location} has no function {name!r}.{suggestion(name, vars(module))}"
            )
        return cls(getattr(module, name), name)

    @functools.cached_property
    def options(self) -> list[Option]:
        """The function's arguments after its inputs."""
        try:
            hints = typing.get_type_hints(getattr(self.function, "func", self.function))
        except (NameError, TypeError):
            hints = {}
        options = []
        for parameter in list(inspect.signature(self.function).parameters.values())[1:]:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                default = REQUIRED if parameter.default is parameter.empty else parameter.default
                hint = hints.get(parameter.name) or _hint_from_default(default)
                options.append(Option(parameter.name, hint, default, f"an argument of {self.name}"))
        return options

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument's value: the given one, converted, or else its default."""
        options = {option.name: option for option in self.options}
        for name in given:
            if name not in options:
                raise SettingsError(f"{self.name} has no argument {name!r}; it takes {listing(options)}.")
        for option in self.options:
            if option.default is REQUIRED and option.name not in given:
                raise SettingsError(f"{self.name} needs a value for {option.name}. Give {option.flag}.")
        return {
            n: option.convert(given[n]) if n in given else option.default for n, option in options.items()
        }

    def declare(self, schema: Schema, arguments: Mapping[str, Any]) -> Declaration:
        with _users_code(self.name):
            return declare(self.function, schema, **arguments)


def model_arguments(values: Mapping[str, Any], source: ModelSource) -> dict[str, Any]:
    """The model's arguments among the trainer's settings, in any of their three spellings."""
    own = {option.name: option for option in TrainSettings.options()}
    taken = {option.name for option in source.options}
    given = {name: value for name, value in values.items() if name not in own}
    for name in given.keys() - taken:
        raise SettingsError(f"there is no setting {name!r}.{suggestion(name, [*own, *taken])}")
    if (rate := own["dropout_rate"].convert(values.get("dropout_rate"))) is not None:
        if "dropout" in given:
            raise SettingsError("--dropout_rate is another name for --dropout. Give one of them.")
        given["dropout_rate" if "dropout_rate" in taken else "dropout"] = rate
    return {**(own["model_args"].convert(values.get("model_args")) or {}), **given}


def _hint_from_default(default: Any) -> Any:
    if isinstance(default, bool | str):
        return type(default)
    # A default of 0 or 1 doesn't mean that 0.5 is wrong.
    return tuple[Untyped, ...] if isinstance(default, tuple | list) else Untyped


@functools.cache
def _run_file(path: Path, modified: int) -> ModuleType:
    """Cached, because both the flags and the job ask for the model."""
    spec = importlib.util.spec_from_file_location(f"_ctrforge_model_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(location: str) -> ModuleType:
    path = local_path(location).absolute() if location.endswith(".py") else None
    if path and not path.is_file():
        raise SettingsError(f"--model: {location} does not exist. Check the path.")
    # As under `python file.py` or `python -m`, but last, so that nothing installed is shadowed.
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    with _users_code(location):
        return _run_file(path, path.stat().st_mtime_ns) if path else importlib.import_module(location)


@contextlib.contextmanager
def _users_code(name: str) -> Iterator[None]:
    """Reports a fault with the user's own file and line."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = (*_OUR_FOLDERS, "<frozen", os.path.dirname(contextlib.__file__) + os.sep + "importlib")
        theirs = [f for f in frames if not f.filename.startswith(ours) and f.filename != contextlib.__file__]
        place = f"{theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else name
        cause = str(error) if isinstance(error, CtrforgeError) else f"{type(error).__name__}: {error}"
        raise GraphError(f"{place}: {cause}") from error
