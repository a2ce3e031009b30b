"""Finds a model function, and reads its arguments from its signature."""

import functools
import inspect
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrforge import models
from ctrforge.data.schema import Schema
from ctrforge.errors import GraphError, SettingsError, listing, setting_suggestion, suggestion
from ctrforge.graph.declare import Declaration, ModelFunction, declare
from ctrforge.runtime import user_code
from ctrforge.settings import REQUIRED, Option, Untyped
from trainer.settings import TrainSettings

# The first release lacked these settings, so it passed flags of these names to a user's model function.
_LATER_SETTINGS = {
    "calibrate",
    "ema_decay",
    "embedding_init",
    "embedding_l2",
    "embedding_lr",
    "group_by",
    "loss_weights",
    "preflight",
    "regression_labels",
    "weight_decay",
}


@dataclass(frozen=True)
class ModelSource:
    """A model function that `--model` names, with its name and its arguments."""

    function: ModelFunction
    name: str

    @classmethod
    def find(cls, model: Any) -> "ModelSource":
        """Finds the model function that a value of `--model` names, importing it if necessary.

        `model` is a function, a built-in model's name, `module:function` or `file.py:function`.
        """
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
        """The model function's arguments after its first, as options that flags can set."""
        try:
            hints = typing.get_type_hints(getattr(self.function, "func", self.function))
        except (NameError, TypeError):
            hints = {}
        options = []
        for parameter in list(inspect.signature(self.function).parameters.values())[1:]:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                default = REQUIRED if parameter.default is parameter.empty else parameter.default
                hint = hints.get(parameter.name) or _hint_from_default(default)
                options.append(
                    Option(
                        parameter.name,
                        hint,
                        default,
                        f"the `{parameter.name}` argument of the model function {self.name}",
                    )
                )
        return options

    @property
    def trainer_options(self) -> list[Option]:
        """The trainer's settings, without any later ones whose names the function's arguments have taken."""
        taken = _LATER_SETTINGS & {option.name for option in self.options}
        return [option for option in TrainSettings.options() if option.name not in taken]

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a value for each of the function's arguments: the given one, converted, or its default."""
        options = {option.name: option for option in self.options}
        for name in given:
            if name not in options:
                raise SettingsError(
                    f"{self.name} has no argument {name!r}; it takes {listing(options)}."
                    f"{setting_suggestion(name, options)}"
                )
        for option in self.options:
            if option.default is REQUIRED and option.name not in given:
                raise SettingsError(f"{self.name} needs a value for {option.name}. Give {option.flag}.")
        return {
            n: option.convert(given[n]) if n in given else option.default for n, option in options.items()
        }

    def declare(self, schema: Schema, arguments: Mapping[str, Any]) -> Declaration:
        """Calls the model function on the schema's columns, and returns the graph that it declares."""
        with user_code.reporting(self.name, GraphError):
            return declare(self.function, schema, **arguments)


def model_arguments(values: Mapping[str, Any], source: ModelSource) -> dict[str, Any]:
    """Picks the model function's arguments out of the keywords of `train`.

    An argument may be a keyword itself or an entry of `model_args`, and `dropout` may be `dropout_rate`.
    """
    trainer_options = {option.name: option for option in source.trainer_options}
    argument_names = {option.name for option in source.options}
    given = {name: value for name, value in values.items() if name not in trainer_options}
    for name in given:
        if name not in argument_names:
            near = setting_suggestion(name, [*trainer_options, *argument_names])
            raise SettingsError(f"there is no setting {name!r}.{near}")
    rate = trainer_options["dropout_rate"].convert(values.get("dropout_rate"))
    if rate is not None:
        if "dropout" in given:
            raise SettingsError("--dropout_rate is another name for --dropout. Give one of them.")
        given["dropout_rate" if "dropout_rate" in argument_names else "dropout"] = rate
    return {**(trainer_options["model_args"].convert(values.get("model_args")) or {}), **given}


def _hint_from_default(default: Any) -> Any:
    """Infers the type of a model argument that has no annotation from its default value."""
    if isinstance(default, bool | str):
        return type(default)
    # A default of 0 or 1 doesn't mean that 0.5 is wrong.
    return tuple[Untyped, ...] if isinstance(default, tuple | list) else Untyped
