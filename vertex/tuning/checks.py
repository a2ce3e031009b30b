"""Checks that a study fits the trainer's fixed flags, before any trial starts."""

from typing import Any

from ctrforge.errors import SettingsError, listing
from ctrforge.metrics.monitor import Monitor
from trainer.settings import TrainSettings
from vertex.forwarded import ForwardedFlags
from vertex.tuning.space import as_flags, covering_points, every_parameter
from vertex.tuning.study import Study


def check_study(flags: ForwardedFlags, study: Study) -> None:
    """Refuses a study that contradicts the fixed flags, or has a value that the trainer would refuse."""
    flags.check_allowed_in_job(study.names)
    given = flags.given(TrainSettings)
    metric = str(given.get("metric", study.monitor.metric))
    if "metric" in study.names or Monitor.named(metric, "--metric") != study.monitor:
        raise SettingsError(
            f"the study's metric is {study.monitor.tag}, which sets --metric. Leave that out."
        )

    tuned = _canonical_names(study.names)
    tuned_and_fixed = tuned & _canonical_names(_fixed_names(flags, given))
    if tuned_and_fixed:
        raise SettingsError(
            f"the study tunes {listing(sorted(tuned_and_fixed))}, which the flags fix. "
            "Drop the flag or the study's parameter."
        )
    if len(tuned) < len(study.names):
        raise SettingsError("dropout_rate is another name for dropout. Tune one of them.")

    doubles = {
        parameter.name.replace("-", "_")
        for parameter in every_parameter(study.parameters)
        if parameter.kind == "double"
    }
    for point in covering_points(study.parameters):
        try:
            flags.check_trial(as_flags(point), doubles & {name.replace("-", "_") for name in point})
        except SettingsError as error:
            raise SettingsError(f"a trial with {' '.join(as_flags(point))} would fail: {error}") from None


def _fixed_names(flags: ForwardedFlags, given: dict[str, Any]) -> set[str]:
    """The names of the settings and model arguments that the flags or their config file set."""
    flag_names = {
        word[2:].partition("=")[0].replace("-", "_") for word in flags.words if word.startswith("--")
    }
    (option,) = [option for option in TrainSettings.options() if option.name == "model_args"]
    return {*given, *flag_names, *(option.convert(given.get(option.name)) or {})}


def _canonical_names(names: set[str]) -> set[str]:
    """The names, with the alias `dropout_rate` replaced by `dropout`."""
    return {"dropout" if name == "dropout_rate" else name for name in names}
