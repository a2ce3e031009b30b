"""Checks the flags that go on to a job, as far as this machine can, by the job's own rules."""

import importlib.machinery
import importlib.util
import os
import typing
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ctrforge import models
from ctrforge.cli import JSON_OPTION, Command
from ctrforge.data.schema import Schema, Slot
from ctrforge.engines.hugectr.checks import check_choices, check_optimizer, check_settings
from ctrforge.errors import GraphError, SettingsError, listing
from ctrforge.flags import read_layers
from ctrforge.log import log
from ctrforge.metrics.monitor import Monitor
from ctrforge.runtime import user_code
from ctrforge.settings import Settings
from preprocess.job import command as preprocess_command
from preprocess.recipes import find_recipe
from preprocess.settings import PreprocessSettings
from trainer.doctor.job import command as doctor_command
from trainer.doctor.settings import DoctorSettings
from trainer.planning.model_source import ModelSource, model_arguments
from trainer.settings import TrainSettings
from trainer.task import command as train_command
from vertex.tuning.space import as_flags, every_parameter, probes
from vertex.tuning.study import Study

_NOT_FOR_JOBS = {
    **dict.fromkeys(
        ["model_dir", "checkpoint_dir", "tensorboard_dir"], "The job's folders follow from --output"
    ),
    "restart": "It would discard the checkpoints after every interruption",
    "dry_run": "The job would train nothing",
}


def without_flag(words: Sequence[str], flag: str) -> tuple[list[str], str | None]:
    """The other words, and the flag's last value."""
    rest, value, remaining = [], None, iter(words)
    for word in remaining:
        name, equals, attached = word.partition("=")
        if name == flag:
            value = attached if equals else next(remaining, "")
        else:
            rest.append(word)
    return rest, value


@dataclass(frozen=True)
class Forwarded:
    """`is_offline` forbids reading a bucket. Only a `remote` job can have modules that are missing here."""

    words: Sequence[str]
    is_offline: bool = False
    is_remote: bool = False

    def _can_read(self, location: Any) -> bool:
        return not (self.is_offline and str(location).startswith("gs://"))

    @property
    def _can_read_config(self) -> bool:
        return self._can_read(without_flag(self.words, "--config")[1])

    def given(self, settings: type[Settings], further: Sequence[str] = ()) -> dict[str, Any]:
        """The config file's values and then the flags', unconverted. Unknown flags are skipped."""
        words = self.words if self._can_read_config else without_flag(self.words, "--config")[0]
        config, flags = read_layers(settings.options(), [*words, *further], "the job", strict=False)
        return {name: value for name, value in {**config, **flags}.items() if value is not None}

    def check_preprocess(self, output: str) -> None:
        if (values := self._read_with_output(preprocess_command, output)) is not None:
            settings = PreprocessSettings.from_values(values)
            if self._can_read(settings.workflow):
                find_recipe(settings)

    def check_doctor(self, output: str) -> None:
        if (values := self._read_with_output(doctor_command, output)) is not None:
            DoctorSettings.from_values(values)

    def _read_with_output(self, command: Command, output: str) -> dict[str, Any] | None:
        """The values of a command that gets the job's --output. None if its --config can't be read."""
        given = self.given(command.settings)
        if "output" in given:
            raise SettingsError("--output goes before the `--`.")
        if not self._can_read_config:
            self._check_singly(command.settings, given, "--config")
            return None
        values = command.read([*self.words, "--output", output])
        values.pop(JSON_OPTION.name, None)
        return values

    def check_trainer(self, study: Study | None = None) -> None:
        given = self.given(TrainSettings)
        for name in [*given, *(study.names if study else ())]:
            if name in _NOT_FOR_JOBS and str(given.get(name)).lower() not in ("false", "no", "0"):
                raise SettingsError(f"leave --{name} out of the trainer's flags. {_NOT_FOR_JOBS[name]}.")
        if study is None:
            return self._check_point([])
        if (
            "metric" in study.names
            or Monitor.named(str(given.get("metric", study.goal.metric)), "--metric") != study.goal
        ):
            raise SettingsError(
                f"the study's metric is {study.goal.tag}, which sets --metric. Leave that out."
            )
        if both := _spelled_once(study.names) & _spelled_once(self._fixed_names(given)):
            raise SettingsError(f"the study tunes {listing(sorted(both))}, which the flags fix. Drop one.")
        if len(_spelled_once(study.names)) < len(study.names):
            raise SettingsError("dropout_rate is another name for dropout. Tune one of them.")
        doubles = {p.name.replace("-", "_") for p in every_parameter(study.parameters) if p.kind == "double"}
        for point in probes(study.parameters):
            try:
                self._check_point(as_flags(point), doubles & {name.replace("-", "_") for name in point})
            except SettingsError as error:
                raise SettingsError(f"a trial with {' '.join(as_flags(point))} would fail: {error}") from None

    def _fixed_names(self, given: dict[str, Any]) -> set[str]:
        flags = {word[2:].partition("=")[0].replace("-", "_") for word in self.words if word.startswith("--")}
        (option,) = [option for option in TrainSettings.options() if option.name == "model_args"]
        return {*given, *flags, *(option.convert(given.get(option.name)) or {})}

    def _check_point(self, tuned: Sequence[str], doubles: Collection[str] = ()) -> None:
        given = self.given(TrainSettings, tuned)
        if not self._can_read_config:
            return self._check_singly(TrainSettings, given, "--config")
        if not self._can_load(given.get("model")):
            own = {option.name for option in TrainSettings.options()}
            TrainSettings.from_values({name: given[name] for name in given if name in own})
            return self._check_singly(TrainSettings, {}, "--model")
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
        """The settings, the model, and all its arguments."""
        values = train_command.read([*self.words, *tuned])
        values.pop(JSON_OPTION.name, None)
        settings = TrainSettings.from_values(values)
        source = ModelSource.find(settings.model)
        return settings, source, source.arguments(model_arguments(values, source))

    def _can_load(self, model: Any) -> bool:
        location, name = user_code.split(str(model))
        if not name or location.endswith(".py") or not self.is_remote:
            return self._can_read(location)
        package = location.partition(".")[0]
        is_here = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
        return bool(package and (is_here or importlib.util.find_spec(package)))

    def _check_singly(self, settings: type[Settings], given: dict[str, Any], unread: str) -> None:
        for option in settings.options():
            if option.name in given:
                option.convert(given[option.name])
        if not vars(self).get("_has_warned"):
            vars(self)["_has_warned"] = True
            log.warning(f"{unread} can't be read from here, so the flags that depend on it are not checked.")


def _check_built_in(source: ModelSource, arguments: dict[str, Any]) -> None:
    """These fit any columns, so made-up ones stand for the data's, beside any that an argument names."""
    lists = [value for value in arguments.values() if isinstance(value, tuple | list | dict)]
    names = dict.fromkeys([*(item for items in lists for item in items if isinstance(item, str)), "?", "??"])
    dense = () if source.function in (models.neumf, models.gmf) else ("dense",)
    try:
        source.declare(Schema(("label",), dense, (tuple(Slot(name, 10) for name in names),)), arguments)
    except GraphError as error:
        raise SettingsError(str(error)) from None


def _spelled_once(names: set[str]) -> set[str]:
    return {"dropout" if name == "dropout_rate" else name for name in names}
