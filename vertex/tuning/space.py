"""A search space: parameters, some of which exist only for certain values of another."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["double", "integer", "categorical", "discrete"]
Point = dict[str, Any]
PARENT_FIELDS: dict[Kind, str] = {
    "integer": "parentIntValues",
    "categorical": "parentCategoricalValues",
    "discrete": "parentDiscreteValues",
}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    # The two bounds of a range, or else every value.
    values: tuple[Any, ...]
    scale: str | None = None
    # Each with the values of this parameter for which it exists.
    children: tuple[tuple["Parameter", tuple[Any, ...]], ...] = ()

    @property
    def is_range(self) -> bool:
        return self.kind in ("double", "integer")

    def children_at(self, value: Any) -> list["Parameter"]:
        return [child for child, values in self.children if value in values]

    def to_json(self) -> dict[str, Any]:
        low, high = self.values[0], self.values[-1]
        values = {"minValue": low, "maxValue": high} if self.is_range else {"values": list(self.values)}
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
    for parameter in parameters:
        yield parameter
        yield from every_parameter([child for child, _ in parameter.children])


def grid(parameters: Sequence[Parameter]) -> Iterator[Point]:
    """Every point of a space without doubles."""
    if not parameters:
        yield {}
        return
    first, *rest = parameters
    for value in range(first.values[0], first.values[1] + 1) if first.is_range else first.values:
        for others in grid([*first.children_at(value), *rest]):
            yield {first.name: value, **others}


def probes(parameters: Sequence[Parameter]) -> list[Point]:
    """A few points, among which every listed value and every bound occurs."""
    choices = []
    for parameter in parameters:
        conditions = itertools.chain.from_iterable(values for _, values in parameter.children)
        choices.append(
            [
                {parameter.name: value, **below}
                for value in dict.fromkeys([*parameter.values, *conditions])
                for below in probes(parameter.children_at(value))
            ]
        )
    return [
        {name: value for points in choices for name, value in points[number % len(points)].items()}
        for number in range(max(map(len, choices), default=1))
    ]


def as_flags(point: Mapping[str, Any]) -> list[str]:
    """As the service passes them, so a discrete 128 is `128.0`."""
    return [f"--{name}={value}" for name, value in point.items()]
