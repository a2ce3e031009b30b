"""Chooses a local study's next point. It depends only on the seed and on the trials so far."""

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
    """None once every point has been tried."""
    tried = [trial.parameters for trial in trials]
    for attempt in range(_ATTEMPTS_AT_A_NEW_POINT if study.algorithm != "GRID_SEARCH" else 0):
        is_random = study.algorithm == "RANDOM_SEARCH" or attempt > 0
        point = _suggest(
            study, trials, random.Random(f"{seed} {len(trials)} {attempt}").getrandbits(32), is_random
        )
        if point not in tried:
            return point
    if any(parameter.kind == "double" for parameter in every_parameter(study.parameters)):
        return None
    # Shuffled, so that a study shorter than the grid varies every parameter.
    points = list(itertools.islice(grid(study.parameters), _GRID_POINTS_SHUFFLED))
    random.Random(seed).shuffle(points)
    return next((point for point in points if point not in tried), None)


def _suggest(study: Study, trials: Sequence[Trial], seed: int, is_random: bool) -> Point:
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
        (study.goal.signed_value(trial.value) for trial in trials if trial.value is not None), default=0.0
    )
    for trial in trials:
        search.enqueue_trial(dict(_coordinates(study.parameters, trial.parameters, "")))
        asked = search.ask()
        _draw(study.parameters, asked, "")
        search.tell(asked, worst if trial.value is None else study.goal.signed_value(trial.value))
    return _draw(study.parameters, search.ask(), "")


def _children(parameter: Parameter, value: Any, key: str) -> Iterator[tuple[Parameter, str]]:
    """Each with a prefix of its own, because two of them may share a name."""
    for number, (child, values) in enumerate(parameter.children):
        if value in values:
            yield child, f"{key}/{number}/"


def _draw(parameters: Sequence[Parameter], trial: Any, prefix: str) -> Point:
    point: Point = {}
    for parameter in parameters:
        key, values, is_log = prefix + parameter.name, parameter.values, "LOG" in (parameter.scale or "")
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


def _coordinates(parameters: Sequence[Parameter], point: Point, prefix: str) -> Iterator[tuple[str, Any]]:
    """What Optuna must answer for `_draw` to give that point."""
    for parameter in parameters:
        key, value = prefix + parameter.name, point[parameter.name]
        yield (
            key,
            parameter.values.index(value) if parameter.kind == "discrete" else _mirrored(parameter, value),
        )
        for child, child_prefix in _children(parameter, value, key):
            yield from _coordinates([child], point, child_prefix)


def _mirrored(parameter: Parameter, value: Any) -> Any:
    if parameter.scale != "UNIT_REVERSE_LOG_SCALE" or not parameter.is_range:
        return value
    low, high = parameter.values
    return min(max(low + high - value, low), high)
