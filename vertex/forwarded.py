"""Checks the flags that are passed on to a job or trial, before it is started.

The checks are those of the job's own command, as far as this machine can make them.
"""

import importlib.machinery
import importlib.util
import os
import typing
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ctrforge import models
from ctrforge.cli import Command
from ctrforge.data.schema import Schema, Slot
from ctrforge.engines.hugectr.checks import check_choices, check_optimizer, check_settings
from ctrforge.errors import GraphError, SettingsError
from ctrforge.flags import read_layers
from ctrforge.log import log
from ctrforge.models.sequential import split_vectors_flag
from ctrforge.runtime import user_code
from ctrforge.settings import Option, Settings
from preprocess.job import command as preprocess_command
from preprocess.recipes import find_recipe
from preprocess.settings import PreprocessSettings
from trainer.auto.job import command as auto_command
from trainer.auto.settings import AutoSettings
from trainer.doctor.job import command as doctor_command
from trainer.doctor.settings import DoctorSettings
from trainer.planning.model_source import ModelSource, model_arguments
from trainer.settings import TrainSettings
from trainer.task import command as train_command

# The trainer's settings that a job or trial must not be given, each with the reason.
_NOT_FOR_JOBS = {
    **dict.fromkeys(
        ["model_dir", "checkpoint_dir", "tensorboard_dir"], "The job's folders follow from --output"
    ),
    "restart": "It would discard the checkpoints after every interruption",
    "dry_run": "The job would train nothing",
}


def without_flag(words: Sequence[str], flag: str) -> tuple[list[str], str | None]:
    """Removes a flag from a command line. Returns the other words, and the flag's last value or None."""
    rest = []
    value = None
    remaining = iter(words)
    for word in remaining:
        name, equals, attached = word.partition("=")
        if name == flag:
            value = attached if equals else next(remaining, "")
        else:
            rest.append(word)
    return rest, value


@dataclass
class ForwardedFlags:
    """The flags after `--`, which a job or trial will pass to its own command."""

    words: Sequence[str]
    # True forbids reading from a bucket, as in a dry run.
    is_offline: bool = False
    # True if the command runs in an image, which may have modules that are missing here.
    is_remote: bool = False
    _has_warned: bool = field(default=False, init=False)

    def _can_read(self, location: Any) -> bool:
        """Whether the checks may read a location. A dry run reads nothing from a bucket."""
        return not (self.is_offline and str(location).startswith("gs://"))

    @property
    def _can_read_config(self) -> bool:
        return self._can_read(without_flag(self.words, "--config")[1])

    def given(self, settings: type[Settings], further: Sequence[str] = ()) -> dict[str, Any]:
        """The unconverted values that the config file and the flags give for a class of settings.

        `further` holds more flags, which override the others. Unknown flags are skipped.
        """
        return self._values_of(settings.options(), further)

    def built_in_arguments(self, further: Sequence[str] = ()) -> dict[str, Any]:
        """The unconverted values that are given for a built-in model's arguments. Other models have none."""
        given = self.given(TrainSettings, further)
        if given.get("model") not in models.__all__:
            return {}
        return self._values_of(ModelSource.find(given["model"]).options, further)

    def _values_of(self, options: Sequence[Option], further: Sequence[str]) -> dict[str, Any]:
        words = self.words if self._can_read_config else without_flag(self.words, "--config")[0]
        config, flags = read_layers(options, [*words, *further], "the job", strict=False)
        return {name: value for name, value in {**config, **flags}.items() if value is not None}

    def check_preprocess(self, output: str) -> None:
        """Checks the flags as `ctrforge preprocess` would."""
        values = self._read_with_output(preprocess_command, output)
        if values is not None:
            settings = PreprocessSettings.from_values(values)
            if self._can_read(settings.workflow):
                find_recipe(settings)

    def check_auto(self, model_dir: str) -> None:
        """Checks the flags as `ctrforge auto` would."""
        given = self.given(AutoSettings)
        for name in given.keys() & _NOT_FOR_JOBS.keys():
            raise SettingsError(f"leave --{name} out of the job's flags. {_NOT_FOR_JOBS[name]}.")
        if not self._can_read_config:
            return self._check_types_only(AutoSettings, given, "--config")
        values = auto_command.read_settings([*self.words, "--model_dir", model_dir])
        AutoSettings.from_values(values)

    def check_scoring(self, command: Command, outputs: Sequence[str]) -> None:
        """Checks the flags as `ctrforge evaluate` or `predict` would, with the flags `outputs` added."""
        if not self._can_read_config:
            return self._check_types_only(command.settings, self.given(command.settings), "--config")
        values = command.read_settings([*self.words, *outputs])
        command.settings.from_values(values)

    def check_doctor(self, output: str) -> None:
        """Checks the flags as `ctrforge doctor` would."""
        values = self._read_with_output(doctor_command, output)
        if values is not None:
            DoctorSettings.from_values(values)

    def _read_with_output(self, command: Command, output: str) -> dict[str, Any] | None:
        """Parses the flags for a command that gets the job's --output. None if --config can't be read."""
        given = self.given(command.settings)
        if "output" in given:
            raise SettingsError("--output goes before the `--`.")
        if not self._can_read_config:
            self._check_types_only(command.settings, given, "--config")
            return None
        return command.read_settings([*self.words, "--output", output])

    def check_trainer(self) -> None:
        """Checks the flags as `ctrforge train` would, for a job that tunes nothing."""
        self.check_allowed_in_job()
        self.check_trial([])

    def check_allowed_in_job(self, tuned_names: Collection[str] = ()) -> None:
        """Refuses the trainer's settings that a job can't take, whether they are given or tuned."""
        given = self.given(TrainSettings)
        for name in [*given, *tuned_names]:
            if name in _NOT_FOR_JOBS and str(given.get(name)).lower() not in ("false", "no", "0"):
                raise SettingsError(f"leave --{name} out of the trainer's flags. {_NOT_FOR_JOBS[name]}.")

    def check_trial(self, tuned: Sequence[str], doubles: Collection[str] = ()) -> None:
        """Checks the trainer's flags together with one trial's `tuned` flags.

        `doubles` names the settings that the study draws from a range of real numbers.
        """
        given = self.given(TrainSettings, tuned)
        if not self._can_read_config:
            return self._check_types_only(TrainSettings, given, "--config")
        if not self._can_load(given.get("model")):
            setting_names = {option.name for option in TrainSettings.options()}
            TrainSettings.from_values({name: given[name] for name in given if name in setting_names})
            return self._check_types_only(TrainSettings, {}, "--model")
        settings, source, arguments = self.read_trainer(tuned)
        for option in [*TrainSettings.options(), *source.options]:
            if option.name in doubles and int in (option.value_type, *typing.get_args(option.value_type)):
                raise SettingsError(f"{option.name} takes whole numbers. Give it an integerValueSpec.")
        if settings.engine == "hugectr":
            check_settings(settings)
            check_choices(settings.shuffle, settings.precision, settings.compression)
            check_optimizer(settings.chosen_optimizer())
        if settings.model is None or settings.model in models.__all__:
            _check_built_in(source, arguments)

    def read_trainer(self, tuned: Sequence[str]) -> tuple[TrainSettings, ModelSource, dict[str, Any]]:
        """Parses the trainer's flags with `tuned`, into its settings, its model and the model's arguments."""
        values = train_command.read_settings([*self.words, *tuned])
        settings = TrainSettings.from_values(values)
        source = ModelSource.find(settings.model)
        return settings, source, source.arguments(model_arguments(values, source))

    def _can_load(self, model: Any) -> bool:
        """Whether the model function that `--model` names should be importable on this machine."""
        location, name = user_code.split(str(model))
        if not name or location.endswith(".py") or not self.is_remote:
            return self._can_read(location)
        package = location.partition(".")[0]
        is_here = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
        return bool(package and (is_here or importlib.util.find_spec(package)))

    def _check_types_only(self, settings: type[Settings], given: dict[str, Any], unread: str) -> None:
        """Checks each given value's type alone, and warns once that the flag `unread` can't be read."""
        for option in settings.options():
            if option.name in given:
                option.convert(given[option.name])
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"{unread} can't be read from here, so the flags that depend on it are not checked.")


def _check_built_in(source: ModelSource, arguments: dict[str, Any]) -> None:
    """Checks a built-in model's arguments by declaring the model on placeholder columns.

    The built-in models fit any columns. The placeholders include every name that an argument lists.
    """
    lists = [value for value in arguments.values() if isinstance(value, tuple | list | dict)]
    names = dict.fromkeys([*(item for items in lists for item in items if isinstance(item, str)), "?", "??"])
    dense = () if source.function in (models.neumf, models.gmf) else ("dense",)
    slots = [Slot(name, 10) for name in names]
    if source.function in (models.din, models.bst):
        item = split_vectors_flag(arguments["vectors"] or "")[1] or "item?"
        slots += [Slot(item, 10), Slot("history?", 10, True, 2, ids_of=item)]
    try:
        source.declare(Schema(("label",), dense, (tuple(slots),)), arguments)
    except GraphError as error:
        raise SettingsError(str(error)) from None
