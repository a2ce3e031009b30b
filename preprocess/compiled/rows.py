"""Rows given as dicts or as columns, with their values found by the names of a workflow's columns."""

import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from preprocess.compiled.derived_cells import cells_of
from preprocess.readers.block import matches, root_of
from preprocess.readers.fields import decode_nested, value_at

# Larger sets of keys are not remembered, because a client chooses them.
_MAX_CACHED_CHARACTERS = 20_000


@dataclass(slots=True)
class Rows:
    """Some rows' values. `cells[r][i]` is row r's value of the column at position `varying[i]`.

    `shared` has a value for every column, which holds for all rows unless the column varies.
    """

    shared: list[Any]
    varying: list[int]
    cells: list[Any]
    # For rows given as columns: each varying column as it was given, with its own types.
    columns: Mapping[int, Any] | None = None
    # Whether the values are a DataFrame's, whose text is taken as it is.
    is_typed: bool = False

    def __len__(self) -> int:
        return len(self.cells)

    def column(self, position: int) -> Any:
        """All rows' values of the column at a position."""
        if position not in self.varying:
            return [self.shared[position]] * len(self)
        if self.columns is not None:
            return self.columns[position]
        place = self.varying.index(position)
        return [row[place] for row in self.cells]


class FieldFinder:
    """Finds a workflow's columns among a row's keys, as the reader of JSON Lines does.

    A key may differ from a column's name in case and padding, or hold the record that a column is a part of.
    """

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = tuple(columns)
        self._names = frozenset(columns)
        self._all = list(range(len(columns)))
        self._getter = operator.itemgetter(*columns)
        self._cached_routes = functools.lru_cache(256)(self._find_routes)

    def from_dicts(self, rows: Sequence[Mapping[str, Any]], context: Mapping[str, Any] | None = None) -> Rows:
        """Rows from one dict each. A field that a row lacks comes from `context`, or else is missing."""
        if complete := self._if_complete(rows, context or {}):
            return complete
        keys = set().union(*rows)
        if not keys <= self._names and self._routes(frozenset(keys - self._names)):
            rows = list(map(self._by_column_names, rows))
            keys = set().union(*rows)
        if not context:
            names = self.columns
            return Rows([None] * len(names), self._all, [list(map(row.get, names)) for row in rows])
        shared = list(map(self._by_column_names(context).get, self.columns))
        varying = [position for position, name in enumerate(self.columns) if name in keys]
        names = tuple(self.columns[position] for position in varying)
        if keys.isdisjoint(context) and self._names.issuperset(context):
            return Rows(shared, varying, [list(map(row.get, names)) for row in rows])
        defaults = [shared[position] for position in varying]
        return Rows(shared, varying, [list(map(row.get, names, defaults)) for row in rows])

    def _if_complete(self, rows: Sequence[Any], context: Mapping[str, Any]) -> Rows | None:
        """A shorter way for the usual rows, each of which has all the fields that the context lacks."""
        varying, getter = self._all, self._getter
        if context:
            varying = [position for position, name in enumerate(self.columns) if name not in context]
            if not varying or not self._names.issuperset(context) or set(map(len, rows)) != {len(varying)}:
                return None
            getter = operator.itemgetter(*[self.columns[position] for position in varying])
        if set(map(type, rows)) != {dict}:  # another mapping may make up a value for an absent key
            return None
        try:
            cells = list(map(getter, rows))
        except KeyError:
            return None
        return Rows(list(map(context.get, self.columns)), varying, cells if varying[1:] else list(zip(cells)))

    def from_columns(
        self,
        columns: Mapping[str, Any],
        count: int,
        context: Mapping[str, Any] | None,
        is_typed: bool = False,
    ) -> Rows:
        """Rows from `count` values for each column, as lists, numpy arrays or Arrow arrays."""
        found = dict(columns)
        for name, (key, path) in self._routes(frozenset(columns.keys() - self._names)).items():
            if name not in found:
                found[name] = (
                    [_part(value, path) for value in cells_of(columns[key])] if path else columns[key]
                )
        given = {position: found[name] for position, name in enumerate(self.columns) if name in found}
        cells = list(zip(*map(cells_of, given.values()), strict=True)) if given else [()] * count
        shared = list(map(self._by_column_names(context or {}).get, self.columns))
        return Rows(shared, list(given), cells, given, is_typed)

    def known(self, keys: Collection[str]) -> set[str]:
        """The workflow's columns that these keys give."""
        return {*self._names.intersection(keys), *self._routes(frozenset(keys) - self._names)}

    def _by_column_names(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        if not (others := row.keys() - self._names):
            return row
        routes = self._routes(frozenset(others))
        return {**{name: _part(row[key], path) for name, (key, path) in routes.items()}, **row}

    def _routes(self, keys: frozenset[Any]) -> dict[str, tuple[str, str]]:
        """For each column that one of `keys` leads to, that key and the path within its value."""
        is_small = sum(len(key) + 50 for key in keys if isinstance(key, str)) <= _MAX_CACHED_CHARACTERS
        return (self._cached_routes if is_small else self._find_routes)(keys)

    def _find_routes(self, keys: frozenset[Any]) -> dict[str, tuple[str, str]]:
        near = sorted(
            key for key in keys if isinstance(key, str) and key.strip().casefold() in self._beginnings
        )
        routes = {}
        for name in self.columns if near else ():
            if hits := matches(near, name):
                routes[name] = near[hits[-1]], ""
            elif root := root_of(name, near):
                routes[name] = root
        return routes

    @functools.cached_property
    def _beginnings(self) -> set[str]:
        """Each column's name, and those of the records or vectors that it may be a part of, case-folded."""
        return {
            name[:end].strip().casefold()
            for name in self.columns
            for end in range(1, len(name) + 1)
            if name[end : end + 1] in ("", ".", "[")
        }


def _part(value: Any, path: str) -> Any:
    if not path:
        return value
    value = decode_nested(value) if isinstance(value, str) else value
    return value_at(
        list(value) if isinstance(value, tuple) or (hasattr(value, "ndim") and value.ndim) else value, path
    )
