"""Permutation importance: how much worse a model's main metric gets when one column is shuffled."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctrforge.data.schema import Schema
from ctrforge.engines.scorer import Scorer
from ctrforge.errors import DataError
from ctrforge.metrics.definitions import INTERVAL_SUFFIXES, definition_of
from ctrforge.metrics.spool import Spool
from ctrforge.metrics.stream import Metrics, Scored, finite
from ctrforge.metrics.tasks import metric_names
from inference.evaluation.measuring import ScoredRows
from inference.scoring.feeds import Feed

DEFAULT_SAMPLE_ROWS = 100_000


@dataclass(frozen=True)
class Importance:
    """The importance of each column, from the highest down, as measured on a sample of `rows` rows."""

    rows: int
    # For each column: `importance`, and `importance_low` and `importance_high` if it has an interval.
    by_column: Mapping[str, Mapping[str, float]]

    def to_dict(self) -> Metrics:
        """Every figure under a flat key, such as `importance/user`."""
        result: Metrics = {"importance_rows": self.rows}
        for column, figures in self.by_column.items():
            result.update({f"{name}/{column}": value for name, value in figures.items()})
        return result


class RowSample:
    """A uniform random sample of at most `max_rows` rows from a stream of tables, kept in the stream's order.

    Each row draws a random number, and the rows with the lowest numbers stay. The rows of a ranked list share
    one number, so that a list stays whole.
    """

    def __init__(self, schema: Schema, max_rows: int, seed: int) -> None:
        self._schema = schema
        self._max_rows = max_rows
        self._random = np.random.default_rng([seed, 0])
        self._tables: list[pa.Table] = []
        self._draws = np.empty(0)
        # Each kept row's position in the stream.
        self._positions = np.empty(0, np.int64)
        self._rows_offered = 0
        self._last_draw = 1.0
        self._limit = 1.0

    def add(self, table: pa.Table) -> None:
        """Offers the next rows, which have the model's input columns."""
        table = table.select(self._schema.columns)
        if self._schema.task == "ranking":
            starts_list = table[self._schema.labels[0]].to_numpy() > 0.5
            by_list = np.r_[self._last_draw, self._random.random(starts_list.sum())]
            self._last_draw = by_list[-1]
            draws = by_list[starts_list.cumsum()]
        else:
            draws = self._random.random(len(table))
        kept = np.flatnonzero(draws < self._limit)
        if len(kept):
            rows = table.take(kept)
            self._tables.append(rows.cast(self._tables[0].schema) if self._tables else rows)
            self._draws = np.r_[self._draws, draws[kept]]
            self._positions = np.r_[self._positions, self._rows_offered + kept]
        self._rows_offered += len(table)
        if len(self._draws) > 2 * self._max_rows:
            self._trim()

    def table(self) -> pa.Table:
        """The sample of all rows so far."""
        self._trim()
        return self._tables[0]

    def values_in(self, spool: Spool) -> np.ndarray:
        """The sampled rows' values, from a spool that has one for every row of the stream."""
        self._trim()
        found = []
        start = 0
        for chunk in spool:
            low, high = np.searchsorted(self._positions, [start, start + len(chunk)])
            found.append(chunk[self._positions[low:high] - start])
            start += len(chunk)
        return np.concatenate(found)

    def _trim(self) -> None:
        if len(self._draws) > self._max_rows:
            first_too_many = np.partition(self._draws, self._max_rows)[self._max_rows]
            # One list stays even if it is longer than the sample.
            self._limit = max(first_too_many, np.nextafter(self._draws.min(), 1))
        is_kept = self._draws < self._limit
        self._tables = [pa.concat_tables(self._tables).filter(is_kept).combine_chunks()]
        self._draws = self._draws[is_kept]
        self._positions = self._positions[is_kept]


def measure_importance(
    feed: Feed, scorer: Scorer, rows: pa.Table, weights: np.ndarray | None, batch_size: int, seed: int
) -> Importance:
    """Scores the sampled `rows` as they are, and once more for each column with that column shuffled."""
    schema = feed.model.schema
    _check_both_classes(rows, schema, feed.name)
    features_by_column = _features_by_column(feed)
    # All columns get the same permutation, so that chance favours none of them.
    order = np.random.default_rng([seed, 1]).permutation(len(rows))
    shuffled = (_with_permuted(rows, features, order) for features in features_by_column.values())
    # One stream serves all passes, because HugeCTR loads the model again for each stream.
    stream = scorer.score_tables(itertools.chain([rows], shuffled), feed.name, batch_size)
    passes = _passes(finite(stream, f"{feed.name} with a column shuffled"), len(rows))

    by_column = {}
    labels, scores = next(passes)
    weighting = contextlib.nullcontext() if weights is None else _spooled(weights)
    with _spooled(labels) as label_spool, _spooled(scores) as score_spool, weighting as weight_spool:
        for column, (_, shuffled_scores) in zip(features_by_column, passes, strict=True):
            with _spooled(shuffled_scores) as shuffled_spool:
                compared = ScoredRows(
                    schema, feed.name, label_spool, [score_spool, shuffled_spool], weight_spool
                )
                by_column[column] = _loss_of_quality(compared.overall(with_curves=False).metrics, schema)
    ranked = sorted(by_column.items(), key=lambda item: -item[1]["importance"])
    return Importance(len(rows), dict(ranked))


def _features_by_column(feed: Feed) -> dict[str, list[str]]:
    """The model's inputs, grouped by each column that they are made from. A vector is one column."""
    schema = feed.model.schema
    workflow = feed.fitted.workflow if feed.fitted else None
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys([*schema.categorical, *schema.dense]):
        columns = workflow.source_columns(name) if workflow else [name]
        for column in dict.fromkeys(re.sub(r"\[\d+\]$", "", column) for column in columns):
            groups.setdefault(column, []).append(name)
    return groups


def _check_both_classes(rows: pa.Table, schema: Schema, source: str) -> None:
    for label in schema.labels:
        values = rows[label].to_numpy().astype(np.float64)
        values = np.unique(values[~np.isnan(values)])
        if not len(values):
            raise DataError(
                f"{source}, column {label!r}: none of the {len(rows):,} rows sampled for --importance has "
                "the label.",
                "Raise --importance_rows.",
            )
        if schema.task_of(label) != "regression" and len(values) < 2:
            raise DataError(
                f"{source}, column {label!r}: the {len(rows):,} rows sampled for --importance "
                "all have the same label, and AUC needs both classes.",
                "Raise --importance_rows.",
            )


def _with_permuted(rows: pa.Table, names: Sequence[str], order: np.ndarray) -> pa.Table:
    for name in names:
        rows = rows.set_column(rows.column_names.index(name), name, rows[name].take(order))
    return rows


def _passes(stream: Iterable[Scored], rows: int) -> Iterator[Scored]:
    """Regroups scored batches into consecutive runs of `rows` rows."""
    batches: list[Scored] = []
    held = 0
    for scored in stream:
        batches.append(scored)
        held += len(scored[0])
        while held >= rows:
            labels, scores = (np.concatenate([batch[part] for batch in batches]) for part in (0, 1))
            yield labels[:rows], scores[:rows]
            batches = [(labels[rows:], scores[rows:])]
            held -= rows


@contextlib.contextmanager
def _spooled(values: np.ndarray) -> Iterator[Spool]:
    with contextlib.closing(Spool(np.float32, *values.shape[1:])) as spool:
        spool.add(values)
        yield spool


def _loss_of_quality(metrics: Mapping[str, float], schema: Schema) -> dict[str, float]:
    """The importance and its interval, from metrics whose baseline is the model on shuffled rows."""
    main = metric_names(schema)[0]
    sign = -1 if definition_of(main).lower_is_better else 1
    figures = {"importance": sign * metrics[f"{main}_difference"] + 0.0}  # adding 0 turns -0 into 0
    keys = [f"{main}_difference{suffix}" for suffix in INTERVAL_SUFFIXES]
    if all(key in metrics for key in keys):
        low, high = sorted(sign * metrics[key] + 0.0 for key in keys)
        figures.update(importance_low=low, importance_high=high)
    return figures
