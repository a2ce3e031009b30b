"""Finds a model function, and reads its arguments from its signature."""

import functools
import inspect
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrforge import models
from ctrforge.data.schema import Schema
from ctrforge.errors import GraphError, SettingsError, listing, suggestion
from ctrforge.graph.declare import Declaration, ModelFunction, declare
from ctrforge.runtime import user_code
from ctrforge.settings import REQUIRED, Option, Untyped
from trainer.settings import TrainSettings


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
        location, name = user_code.split(str(model))
        if not name:
            raise SettingsError(
                f"--model must be {listing(models.__all__)}, package.module:function or file.py:function, "
                f"not {model!r}.{suggestion(str(model), models.__all__)}"
            )
        module = user_code.load(location, "--model", GraphError)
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
        with user_code.reporting(self.name, GraphError):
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
