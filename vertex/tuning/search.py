"""Chooses the parameter values of a local study's next trial, from the seed and the trials so far."""

import itertools
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ctrforge.errors import missing_extra
from vertex.tuning.space import Parameter, Point, every_parameter, grid
from vertex.tuning.study import Study
from vertex.tuning.trials import Trial

_RANDOM_TRIALS_FIRST = 8
_ATTEMPTS_AT_A_NEW_POINT = 30
_GRID_POINTS_SHUFFLED = 100_000


def next_point(study: Study, trials: Sequence[Trial], seed: int) -> Point | None:
    """Chooses parameter values that no trial has had yet, or returns None if none are left."""
    tried = [trial.parameters for trial in trials]
    if study.algorithm != "GRID_SEARCH":
        for attempt in range(_ATTEMPTS_AT_A_NEW_POINT):
            is_random = study.algorithm == "RANDOM_SEARCH" or attempt > 0
            attempt_seed = random.Random(f"{seed} {len(trials)} {attempt}").getrandbits(32)
            point = _suggest(study, trials, attempt_seed, is_random)
            if point not in tried:
                return point
    if any(parameter.kind == "double" for parameter in every_parameter(study.parameters)):
        return None
    # Shuffled, so that a study shorter than the grid varies every parameter.
    points = list(itertools.islice(grid(study.parameters), _GRID_POINTS_SHUFFLED))
    random.Random(seed).shuffle(points)
    return next((point for point in points if point not in tried), None)


def _suggest(study: Study, trials: Sequence[Trial], seed: int, is_random: bool) -> Point:
    """Replays the trials into a new Optuna study, and asks its TPE or random sampler for a point."""
    try:
        import optuna
    except ImportError:
        raise missing_extra("`ctrforge tune`", "tune") from None
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        tpe = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS_FIRST, seed=seed, multivariate=True, group=True
        )
    search = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.RandomSampler(seed) if is_random else tpe
    )
    # Failed and running trials count as the worst, which steers the search away from them.
    worst = min(
        (study.monitor.signed_value(trial.value) for trial in trials if trial.value is not None), default=0.0
    )
    for trial in trials:
        search.enqueue_trial(dict(_optuna_params(study.parameters, trial.parameters, "")))
        asked = search.ask()
        _draw(study.parameters, asked, "")
        search.tell(asked, worst if trial.value is None else study.monitor.signed_value(trial.value))
    return _draw(study.parameters, search.ask(), "")


def _children(parameter: Parameter, value: Any, key: str) -> Iterator[tuple[Parameter, str]]:
    """Yields the conditional parameters that exist at a parameter's value, each with its name's prefix.

    The prefixes differ, because two conditional parameters may share a name.
    """
    for number, (child, values) in enumerate(parameter.children):
        if value in values:
            yield child, f"{key}/{number}/"


def _draw(parameters: Sequence[Parameter], trial: Any, prefix: str) -> Point:
    """Asks an Optuna trial for a value of each parameter, and of the conditional parameters that follow."""
    point: Point = {}
    for parameter in parameters:
        key = prefix + parameter.name
        values = parameter.values
        is_log = "LOG" in (parameter.scale or "")
        if parameter.is_range:
            suggest = trial.suggest_float if parameter.kind == "double" else trial.suggest_int
            value = _mirrored(parameter, suggest(key, *values, log=is_log))
        elif parameter.kind == "discrete":
            value = values[trial.suggest_int(key, 0, len(values) - 1)]
        else:
            value = trial.suggest_categorical(key, values)
        point[parameter.name] = value
        for child, child_prefix in _children(parameter, value, key):
            point |= _draw([child], trial, child_prefix)
    return point


def _optuna_params(parameters: Sequence[Parameter], point: Point, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields the names and values that Optuna must suggest for `_draw` to return `point`."""
    for parameter in parameters:
        key = prefix + parameter.name
        value = point[parameter.name]
        if parameter.kind == "discrete":
            yield key, parameter.values.index(value)
        else:
            yield key, _mirrored(parameter, value)
        for child, child_prefix in _children(parameter, value, key):
            yield from _optuna_params([child], point, child_prefix)


def _mirrored(parameter: Parameter, value: Any) -> Any:
    """Reflects a value within its range if the scale is reverse log, which Optuna doesn't have."""
    if parameter.scale != "UNIT_REVERSE_LOG_SCALE" or not parameter.is_range:
        return value
    low, high = parameter.values
    return min(max(low + high - value, low), high)
