"""Reads and checks a study file: Vertex AI's StudySpec, in YAML or JSON."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from ctrforge.errors import SettingsError, listing, suggestion
from ctrforge.flags import read_mapping
from ctrforge.metrics.monitor import Monitor
from ctrforge.settings import converted
from vertex.tuning.space import PARENT_FIELDS, Kind, Parameter, every_parameter

_Algorithm = Literal["ALGORITHM_UNSPECIFIED", "GRID_SEARCH", "RANDOM_SEARCH"]
_Selection = Literal["MEASUREMENT_SELECTION_TYPE_UNSPECIFIED", "LAST_MEASUREMENT", "BEST_MEASUREMENT"]
_Scale = Literal["SCALE_TYPE_UNSPECIFIED", "UNIT_LINEAR_SCALE", "UNIT_LOG_SCALE", "UNIT_REVERSE_LOG_SCALE"]
_VALUE_TYPES: dict[Kind, type] = {"double": float, "integer": int, "categorical": str, "discrete": float}
_COUNTS = ("maxTrialCount", "parallelTrialCount", "maxFailedTrialCount")
_MAX_DISCRETE_VALUES = 1000
_MIN_DISCRETE_GAP = 1e-10
_REFUSED = {
    **dict.fromkeys(["observationNoise", "defaultValue"], "Tuning jobs don't take it"),
    **dict.fromkeys(
        [f"{rule}StoppingSpec" for rule in ("decayCurve", "medianAutomated", "convexAutomated")],
        "The trainer stops early by itself, with --patience",
    ),
    "studyStoppingConfig": "Use --max_trial_count",
    "trialJobSpec": "It follows from the flags",
}


@dataclass(frozen=True)
class Study:
    parameters: tuple[Parameter, ...]
    algorithm: str
    takes_best_measurement: bool
    # Those of `_COUNTS` that the file gives.
    counts: dict[str, int]
    goal: Monitor

    @classmethod
    def read(cls, file: str) -> "Study":
        content = read_mapping(file, "hold a StudySpec, with `metrics` and `parameters`")
        try:
            return _study(content)
        except SettingsError as error:
            raise SettingsError(f"{file}: {error}") from None

    @property
    def names(self) -> set[str]:
        return {parameter.name.replace("-", "_") for parameter in every_parameter(self.parameters)}

    @property
    def metric_flag(self) -> str:
        return f"--metric={self.goal.metric}"

    def to_json(self) -> dict[str, Any]:
        return {
            "metrics": [{"metricId": self.goal.tag, "goal": _direction(self.goal)}],
            "parameters": [parameter.to_json() for parameter in self.parameters],
            "algorithm": self.algorithm,
            "measurementSelectionType": f"{'BEST' if self.takes_best_measurement else 'LAST'}_MEASUREMENT",
        }


def _direction(goal: Monitor) -> str:
    return "MINIMIZE" if goal.is_minimised else "MAXIMIZE"


def _fields(value: Any, place: str, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Any]:
    """The API takes both `parameterId` and `parameter_id`."""
    if not isinstance(value, dict):
        raise SettingsError(f"{place} must map fields to values, not be {value!r}.")
    fields = {re.sub(r"_(\w)", lambda m: m[1].upper(), str(name)): item for name, item in value.items()}
    for name in fields:
        if name in _REFUSED:
            raise SettingsError(f"{place} has {name}. {_REFUSED[name]}, so leave it out.")
        if name not in (known := [*required, *optional]):
            remedy = suggestion(name, known) or f" It has {listing(known)}."
            raise SettingsError(f"{place} has no field {name!r}.{remedy}")
    if missing := [name for name in required if fields.get(name) is None]:
        raise SettingsError(f"{place} needs {listing(missing)}.")
    return fields


def _items(value: Any, place: str) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise SettingsError(f"{place} must be a list with at least one item.")
    return value


def _choice(fields: dict[str, Any], name: str, choices: Any) -> str:
    return converted(fields.get(name, get_args(choices)[0]), choices, name)


def _study(content: dict[str, Any]) -> Study:
    counts = {}
    if {"studySpec", "study_spec"} & content.keys():  # as in gcloud's config file
        job = _fields(content, "the file", ["studySpec"], _COUNTS)
        content, counts = job["studySpec"], {n: converted(job[n], int, n) for n in _COUNTS if n in job}
    spec = _fields(content, "the study", ["metrics", "parameters"], ["algorithm", "measurementSelectionType"])
    metrics = [_fields(item, "a metric", ["metricId", "goal"]) for item in _items(spec["metrics"], "metrics")]
    goal = Monitor.named(str(metrics[0]["metricId"]), "metricId")
    if [str(metric["goal"]).upper() for metric in metrics] != [_direction(goal)]:
        raise SettingsError(
            f"the trainer reports one metric. Give metricId {goal.tag} with goal {_direction(goal)}."
        )
    parameters = tuple(map(_parameter, _items(spec["parameters"], "parameters")))
    _check_names_differ(parameters)
    algorithm = _choice(spec, "algorithm", _Algorithm)
    doubles = [parameter.name for parameter in every_parameter(parameters) if parameter.kind == "double"]
    if algorithm == "GRID_SEARCH" and doubles:
        raise SettingsError(f"GRID_SEARCH can't cover the range of {doubles[0]}. Use a discreteValueSpec.")
    takes_best = _choice(spec, "measurementSelectionType", _Selection) == "BEST_MEASUREMENT"
    return Study(parameters, algorithm, takes_best, counts, goal)


def _parameter(content: Any) -> Parameter:
    kinds = {f"{kind}ValueSpec": kind for kind in _VALUE_TYPES}
    fields = _fields(
        content, "a parameter", ["parameterId"], [*kinds, "scaleType", "conditionalParameterSpecs"]
    )
    name = fields["parameterId"]
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w-]*", name):
        raise SettingsError(f"parameterId {name!r} must be a flag's name without its dashes, such as lr.")
    if len(given := [field for field in kinds if field in fields]) != 1:
        raise SettingsError(f"{name} needs exactly one of {listing(kinds)}.")
    kind, place = kinds[given[0]], f"{name}'s {given[0]}"
    if kind in ("double", "integer"):
        bounds = _fields(fields[given[0]], place, ["minValue", "maxValue"])
        values = tuple(
            converted(bounds[b], _VALUE_TYPES[kind], f"{name}'s {b}") for b in ("minValue", "maxValue")
        )
    else:
        values = _listed(fields[given[0]], kind, place)
    scale = _choice(fields, "scaleType", _Scale)
    parameter = Parameter(name, kind, values, None if scale == "SCALE_TYPE_UNSPECIFIED" else scale)
    _check_values(parameter)
    conditions = fields.get("conditionalParameterSpecs") or ()
    conditions = conditions and _items(conditions, f"{name}'s conditionalParameterSpecs")
    return replace(parameter, children=tuple(_child(condition, parameter) for condition in conditions))


def _listed(content: Any, kind: Kind, place: str) -> tuple[Any, ...]:
    values = _items(_fields(content, place, ["values"])["values"], f"the values of {place}")
    if kind == "categorical":  # YAML has already read what wasn't quoted
        values = [",".join(map(str, value)) if isinstance(value, list) else value for value in values]
        values = [str(value).lower() if isinstance(value, bool) else value for value in values]
    return tuple(converted(value, _VALUE_TYPES[kind], f"each value of {place}") for value in values)


def _check_values(parameter: Parameter) -> None:
    name, values = parameter.name, parameter.values
    if parameter.is_range and values[0] > values[1]:
        raise SettingsError(f"{name}'s minValue is above its maxValue. Swap them.")
    if parameter.kind == "categorical" and parameter.scale:
        raise SettingsError(f"{name} is categorical, and so has no scaleType. Leave it out.")
    if parameter.kind == "categorical" and len(set(values)) < len(values):
        raise SettingsError(f"{name} lists a value twice. List each once.")
    if parameter.kind == "discrete" and (
        len(values) > _MAX_DISCRETE_VALUES
        or any(b - a < _MIN_DISCRETE_GAP for a, b in itertools.pairwise(values))
    ):
        raise SettingsError(
            f"{name} must list at most {_MAX_DISCRETE_VALUES:,} values, ascending, each once."
        )
    if "LOG" in (parameter.scale or "") and values[0] <= 0:
        raise SettingsError(f"{name} has a log scale, which can't reach {values[0]:g}. Start it above 0.")


def _child(content: Any, parent: Parameter) -> tuple[Parameter, tuple[Any, ...]]:
    if parent.kind not in PARENT_FIELDS:
        raise SettingsError(f"{parent.name} is a double, so nothing can depend on it. Make it discrete.")
    place, field = f"a condition on {parent.name}", PARENT_FIELDS[parent.kind]
    fields = _fields(content, place, ["parameterSpec", field])
    values = _listed(fields[field], parent.kind, place)
    for value in values:
        if not (parent.values[0] <= value <= parent.values[1] if parent.is_range else value in parent.values):
            raise SettingsError(f"{place} names {value!r}, which {parent.name} never is. Correct it.")
    return _parameter(fields["parameterSpec"]), values


def _check_names_differ(parameters: Sequence[Parameter]) -> None:
    """Two children of one parameter may share a name, if they never exist together."""
    seen: set[str] = set()
    for parameter in parameters:
        own, *below = (other.name.replace("-", "_") for other in every_parameter([parameter]))
        if twice := seen & {own, *below} or {own} & set(below):
            raise SettingsError(f"{listing(twice)} is a parameter twice. Give it once.")
        seen |= {own, *below}
        for value in {value for _, values in parameter.children for value in values}:
            _check_names_differ(parameter.children_at(value))
