"""Reads and checks a study file: Vertex AI's StudySpec, in YAML or JSON."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from ctrforge.errors import SettingsError, listing, suggestion
from ctrforge.flags import read_mapping
from ctrforge.io.config_file import unique_keys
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
# The fields of Vertex AI's API that a study file must not have, each with the reason.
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
    """A hyperparameter study: its search space, its search algorithm and the metric to optimise."""

    parameters: tuple[Parameter, ...]
    algorithm: str
    uses_best_measurement: bool
    # The trial counts that the file gives, such as `maxTrialCount`.
    counts: dict[str, int]
    monitor: Monitor

    @classmethod
    def read(cls, file: str) -> "Study":
        """Reads and checks a study file."""
        content = read_mapping(file, "hold a StudySpec, with `metrics` and `parameters`")
        try:
            return _parse_study(content)
        except SettingsError as error:
            raise SettingsError(f"{file}: {error}") from None

    @property
    def names(self) -> set[str]:
        """The names of all tuned settings, with underscores for hyphens."""
        return {parameter.name.replace("-", "_") for parameter in every_parameter(self.parameters)}

    @property
    def metric_flag(self) -> str:
        """The flag that makes the trainer monitor and report the study's metric."""
        return f"--metric={self.monitor.metric}"

    def to_json(self) -> dict[str, Any]:
        """The study as a Vertex AI StudySpec."""
        return {
            "metrics": [{"metricId": self.monitor.tag, "goal": _direction(self.monitor)}],
            "parameters": [parameter.to_json() for parameter in self.parameters],
            "algorithm": self.algorithm,
            "measurementSelectionType": f"{'BEST' if self.uses_best_measurement else 'LAST'}_MEASUREMENT",
        }


def _direction(monitor: Monitor) -> str:
    """The StudySpec's `goal` for a metric: MINIMIZE or MAXIMIZE."""
    return "MINIMIZE" if monitor.is_minimised else "MAXIMIZE"


def _fields(value: Any, place: str, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Any]:
    """Checks that a mapping has the required fields and no unknown ones, and returns it in camelCase.

    The API takes both `parameterId` and `parameter_id`. `place` names the mapping in messages.
    """
    if not isinstance(value, dict):
        raise SettingsError(f"{place} must map fields to values, not be {value!r}.")
    names = [re.sub(r"_(\w)", lambda m: m[1].upper(), str(name)) for name in value]
    fields = unique_keys(zip(names, value.values(), strict=True), place)
    known = [*required, *optional]
    for name in fields:
        if name in _REFUSED:
            raise SettingsError(f"{place} has {name}. {_REFUSED[name]}, so leave it out.")
        if name not in known:
            remedy = suggestion(name, known) or f" It has {listing(known)}."
            raise SettingsError(f"{place} has no field {name!r}.{remedy}")
    if missing := [name for name in required if fields.get(name) is None]:
        raise SettingsError(f"{place} needs {listing(missing)}.")
    return fields


def _items(value: Any, place: str) -> list[Any]:
    """Checks that a value is a list that is not empty, and returns it."""
    if not isinstance(value, list) or not value:
        raise SettingsError(f"{place} must be a list with at least one item.")
    return value


def _choice(fields: dict[str, Any], name: str, choices: Any) -> str:
    """Reads a field whose value is one of a `Literal`'s choices. The first choice is the default."""
    return converted(fields.get(name, get_args(choices)[0]), choices, name)


def _parse_study(content: dict[str, Any]) -> Study:
    """Parses a study file's content, which is a StudySpec or a job that holds one."""
    counts = {}
    if {"studySpec", "study_spec"} & content.keys():  # as in gcloud's config file
        job = _fields(content, "the file", ["studySpec"], _COUNTS)
        content = job["studySpec"]
        counts = {name: converted(job[name], int, name) for name in _COUNTS if name in job}
    spec = _fields(content, "the study", ["metrics", "parameters"], ["algorithm", "measurementSelectionType"])
    metrics = [_fields(item, "a metric", ["metricId", "goal"]) for item in _items(spec["metrics"], "metrics")]
    monitor = Monitor.named(str(metrics[0]["metricId"]), "metricId")
    if [str(metric["goal"]).upper() for metric in metrics] != [_direction(monitor)]:
        raise SettingsError(
            f"the trainer reports one metric. Give metricId {monitor.tag} with goal {_direction(monitor)}."
        )
    parameters = tuple(map(_parse_parameter, _items(spec["parameters"], "parameters")))
    _check_names_differ(parameters)
    algorithm = _choice(spec, "algorithm", _Algorithm)
    doubles = [parameter.name for parameter in every_parameter(parameters) if parameter.kind == "double"]
    if algorithm == "GRID_SEARCH" and doubles:
        raise SettingsError(f"GRID_SEARCH can't cover the range of {doubles[0]}. Use a discreteValueSpec.")
    uses_best = _choice(spec, "measurementSelectionType", _Selection) == "BEST_MEASUREMENT"
    return Study(parameters, algorithm, uses_best, counts, monitor)


def _parse_parameter(content: Any) -> Parameter:
    """Parses and checks one ParameterSpec, with its conditional parameters."""
    kinds = {f"{kind}ValueSpec": kind for kind in _VALUE_TYPES}
    fields = _fields(
        content, "a parameter", ["parameterId"], [*kinds, "scaleType", "conditionalParameterSpecs"]
    )
    name = fields["parameterId"]
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w-]*", name):
        raise SettingsError(f"parameterId {name!r} must be a flag's name without its dashes, such as lr.")
    given = [field for field in kinds if field in fields]
    if len(given) != 1:
        raise SettingsError(f"{name} needs exactly one of {listing(kinds)}.")
    kind = kinds[given[0]]
    place = f"{name}'s {given[0]}"
    if kind in ("double", "integer"):
        bounds = _fields(fields[given[0]], place, ["minValue", "maxValue"])
        values = tuple(
            converted(bounds[b], _VALUE_TYPES[kind], f"{name}'s {b}") for b in ("minValue", "maxValue")
        )
    else:
        values = _parse_values(fields[given[0]], kind, place)
    scale = _choice(fields, "scaleType", _Scale)
    parameter = Parameter(name, kind, values, None if scale == "SCALE_TYPE_UNSPECIFIED" else scale)
    _check_values(parameter)
    conditions = fields.get("conditionalParameterSpecs") or ()
    conditions = conditions and _items(conditions, f"{name}'s conditionalParameterSpecs")
    return replace(
        parameter, children=tuple(_parse_condition(condition, parameter) for condition in conditions)
    )


def _parse_values(content: Any, kind: Kind, place: str) -> tuple[Any, ...]:
    """Parses the `values` of a categorical or discrete parameter, or of a condition."""
    values = _items(_fields(content, place, ["values"])["values"], f"the values of {place}")
    if kind == "categorical":  # YAML has already read what wasn't quoted
        values = [",".join(map(str, value)) if isinstance(value, list) else value for value in values]
        values = [str(value).lower() if isinstance(value, bool) else value for value in values]
    return tuple(converted(value, _VALUE_TYPES[kind], f"each value of {place}") for value in values)


def _check_values(parameter: Parameter) -> None:
    """Refuses a parameter whose bounds, values or scale Vertex AI would refuse."""
    name = parameter.name
    values = parameter.values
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


def _parse_condition(content: Any, parent: Parameter) -> tuple[Parameter, tuple[Any, ...]]:
    """Parses a ConditionalParameterSpec into its parameter and the parent's values for which it exists."""
    if parent.kind not in PARENT_FIELDS:
        raise SettingsError(f"{parent.name} is a double, so nothing can depend on it. Make it discrete.")
    place = f"a condition on {parent.name}"
    field = PARENT_FIELDS[parent.kind]
    fields = _fields(content, place, ["parameterSpec", field])
    values = _parse_values(fields[field], parent.kind, place)
    for value in values:
        if not (parent.values[0] <= value <= parent.values[1] if parent.is_range else value in parent.values):
            raise SettingsError(f"{place} names {value!r}, which {parent.name} never is. Correct it.")
    return _parse_parameter(fields["parameterSpec"]), values


def _check_names_differ(parameters: Sequence[Parameter]) -> None:
    """Refuses a search space in which one trial could get two parameters of the same name.

    Two children of one parameter may share a name, if they never exist together.
    """
    seen: set[str] = set()
    for parameter in parameters:
        name, *descendants = (other.name.replace("-", "_") for other in every_parameter([parameter]))
        repeated = (seen & {name, *descendants}) or ({name} & set(descendants))
        if repeated:
            raise SettingsError(f"{listing(repeated)} is a parameter twice. Give it once.")
        seen |= {name, *descendants}
        for value in {value for _, values in parameter.children for value in values}:
            _check_names_differ(parameter.children_at(value))
