"""A search space: parameters, some of which exist only for certain values of another."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["double", "integer", "categorical", "discrete"]
# One trial's parameter values, by name.
Point = dict[str, Any]
# The StudySpec field in which a condition lists its parent's values, by the parent's kind.
PARENT_FIELDS: dict[Kind, str] = {
    "integer": "parentIntValues",
    "categorical": "parentCategoricalValues",
    "discrete": "parentDiscreteValues",
}


@dataclass(frozen=True)
class Parameter:
    """A hyperparameter to search, with its range or values and the parameters that depend on it."""

    name: str
    kind: Kind
    # The two bounds of a range, or else every value.
    values: tuple[Any, ...]
    scale: str | None = None
    # The conditional parameters, each with the values of this parameter for which it exists.
    children: tuple[tuple["Parameter", tuple[Any, ...]], ...] = ()

    @property
    def is_range(self) -> bool:
        return self.kind in ("double", "integer")

    def children_at(self, value: Any) -> list["Parameter"]:
        """The conditional parameters that exist when this parameter has `value`."""
        return [child for child, values in self.children if value in values]

    def to_json(self) -> dict[str, Any]:
        """The parameter as a Vertex AI ParameterSpec."""
        values: dict[str, Any] = {"values": list(self.values)}
        if self.is_range:
            values = {"minValue": self.values[0], "maxValue": self.values[-1]}
        spec: dict[str, Any] = {"parameterId": self.name, f"{self.kind}ValueSpec": values}
        if self.scale:
            spec["scaleType"] = self.scale
        if self.children:
            spec["conditionalParameterSpecs"] = [
                {"parameterSpec": child.to_json(), PARENT_FIELDS[self.kind]: {"values": list(values)}}
                for child, values in self.children
            ]
        return spec


def every_parameter(parameters: Sequence[Parameter]) -> Iterator[Parameter]:
    """Yields the parameters and, at any depth, their conditional parameters."""
    for parameter in parameters:
        yield parameter
        yield from every_parameter([child for child, _ in parameter.children])


def grid(parameters: Sequence[Parameter]) -> Iterator[Point]:
    """Yields every combination of values in a search space that has no real-valued range."""
    if not parameters:
        yield {}
        return
    first, *rest = parameters
    values = range(first.values[0], first.values[1] + 1) if first.is_range else first.values
    for value in values:
        for others in grid([*first.children_at(value), *rest]):
            yield {first.name: value, **others}


def covering_points(parameters: Sequence[Parameter]) -> list[Point]:
    """A few points among which every listed value and every bound occurs, for checking a study's flags."""
    choices = []
    for parameter in parameters:
        conditions = itertools.chain.from_iterable(values for _, values in parameter.children)
        choices.append(
            [
                {parameter.name: value, **below}
                for value in dict.fromkeys([*parameter.values, *conditions])
                for below in covering_points(parameter.children_at(value))
            ]
        )
    return [
        {name: value for points in choices for name, value in points[number % len(points)].items()}
        for number in range(max(map(len, choices), default=1))
    ]


def as_flags(point: Mapping[str, Any]) -> list[str]:
    """A point as command-line flags, in the form that Vertex AI gives them: a discrete 128 is `128.0`."""
    return [f"--{name}={value}" for name, value in point.items()]
