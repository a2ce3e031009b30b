"""Loads a saved model once, to score raw rows in Python."""

import importlib.util
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import Origin
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.scorer import Scorer
from ctrforge.errors import DataError, SettingsError, listing, suggestion
from ctrforge.io.paths import local_path
from ctrforge.log import log
from ctrforge.metrics.stream import NonFiniteScoresError, Scored, finite
from ctrforge.store.key_index import StoredVectors
from inference.scoring.given_rows import RowReader, is_frame
from inference.scoring.online import OnlineModel, open_with_workflow
from inference.scoring.raw_feed import RawFeed, with_zero_labels
from inference.scoring.subgraph import SCORE, Subgraph, checked_outputs
from inference.scoring.unseen import Drift
from inference.settings import ScoringSettings
from preprocess.compiled.rows import Rows
from preprocess.compiled.workflow import CompiledWorkflow, Features, transformation_of
from preprocess.execution.raw_dataset import error_context
from preprocess.readers.arrow_types import as_array
from preprocess.readers.sources import Source, as_sources
from preprocess.readers.values import without_padding

# A larger DataFrame is worth the fixed cost of the file pipeline, which uses all cores.
_MAX_COMPILED_FRAME_ROWS = 1024


class _SharedScorer(Scorer):
    """Lets threads take turns with an engine, which reuses its buffers. Rows are prepared before a turn."""

    def __init__(self, scorer: Scorer) -> None:
        self.inner = scorer
        # One for each process, because a fork can copy a lock that another thread holds.
        self._locks: dict[int, threading.Lock] = {}

    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        return self._in_turn(lambda: self.inner.score(data, batch_size, max_batches))

    def score_tables(self, tables: Iterable[pa.Table], source: str, batch_size: int) -> Iterator[Scored]:
        prepared = list(tables)
        return self._in_turn(lambda: self.inner.score_tables(prepared, source, batch_size))

    def _in_turn(self, start: Any) -> Iterator[Scored]:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            return iter(list(start()))


class Predictor:
    """A saved model that is loaded once, and then scores raw rows.

    The vocabularies are held in memory, and the embedding tables are memory-mapped. Several threads may share
    a Predictor. On the CPU, a forked process may use its parent's.

    Args:
        model_dir: The folder of a model that `train` saved, with its workflow.
        engine: "embedded", "hugectr", or "auto" for HugeCTR where it is installed and has a GPU.
        device: "cpu", "cuda", or "auto" for a GPU if there is one. Unless "hugectr" or "cuda" is asked for,
            dicts and small DataFrames are scored on the calling thread, which is faster for them.
        batch_size: The number of rows that the network scores at a time.

    Raises:
        ModelError: If the folder holds no saved model with a workflow.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        *,
        engine: str = "auto",
        device: str = "auto",
        batch_size: int = 2048,
    ) -> None:
        given = {"model_dir": model_dir, "engine": engine, "device": device, "batch_size": batch_size}
        self._settings = settings = ScoringSettings.from_values({**given, "data": ()})
        self._model, self._fitted = open_with_workflow(local_path(settings.model_dir))
        self._transformation = transformation_of(self._fitted)
        self._drift = Drift(self._model, self._fitted)
        # The optional columns whose absence has had its one warning.
        self._reported_absent: set[str] = set()
        self._output_readers: dict[str, RowReader] = {}
        self._needs_engine = settings.engine == "hugectr" or settings.device == "cuda"
        self._engine = None
        if self._needs_engine or importlib.util.find_spec("torch") or importlib.util.find_spec("hugectr"):
            self._engine = _SharedScorer(choose_engine(settings, "score").load(self._model))
        # Map the weights now, so that they stay this model's even if training later replaces the folder.
        self._weights = self._model.weights(mapped=True)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the labels that the model predicts, in the order of the columns of `score`."""
        return self._model.schema.labels

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names that the model function gave with `output`, which the method `output` takes."""
        return tuple(self._model.graph.outputs)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the raw columns that the model reads."""
        return self._fitted.workflow.input_columns

    @property
    def unseen_shares(self) -> dict[str, float]:
        """For each column with a vocabulary, the share of the values scored so far that it lacks."""
        return self._drift.unseen(self._drift.counts).shares

    def score(self, rows: Any, context: Mapping[str, Any] | None = None) -> np.ndarray:
        """Scores raw rows, after transforming them with the model's workflow.

        Args:
            rows: A dict, a list of dicts, a dict of lists, a pandas or Polars DataFrame, or an Arrow table.
                In a dict, an absent field is missing. Fields that the model doesn't read are ignored.
            context: The fields that all rows share, such as the user's. They are worked on once. A row's own
                field takes the place of the context's.

        Returns:
            An array of shape `[rows]`, or `[rows, labels]` if the model has several labels.

        Raises:
            DataError: If a value can't be used, or a DataFrame lacks a feature column.
        """
        _check_context(context)
        if type(rows) in (dict, list) or not is_frame(rows):
            scores = self._score_rows(self._reader.from_python(rows, context), "the given rows")
        else:
            scores = self._score_frame(as_sources(rows, "given")[0], context)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def output(self, name: str, rows: Any, context: Mapping[str, Any] | None = None) -> np.ndarray:
        """Computes one of the model's named outputs for raw rows, such as a tower's vector.

        The rows need only the columns that the output depends on. It is computed on the calling thread.

        Args:
            name: One of the names in `outputs`.
            rows: The rows, in any form that `score` takes.
            context: The fields that all rows share, as in `score`.

        Returns:
            An array of shape `[rows, width]`.

        Raises:
            SettingsError: If the model has no such output.
            DataError: If a value can't be used, or a DataFrame lacks a column that the output depends on.
        """
        _check_context(context)
        widths = self._online.widths
        checked_outputs([name], list(widths))
        if name not in self._output_readers:
            columns = Subgraph.of(self._model.graph, self._model.schema, [name]).columns
            self._output_readers[name] = RowReader(self._fitted.with_only(columns), self._workflow.fields)
        reader = self._output_readers[name]
        if type(rows) in (dict, list) or not is_frame(rows):
            return self._compute(reader.from_python(rows, context), "the given rows", name)
        source = as_sources(rows, "given")[0]
        if not len(source.content):
            return np.empty((0, widths[name]), np.float32)
        return self._compute(reader.from_frame(source, context), source.name, name)

    def _score_frame(self, source: Source, context: Mapping[str, Any] | None) -> np.ndarray:
        if not len(source.content):
            return np.empty((0, len(self.labels)), np.float32)
        if self._engine and not context and len(source.content) > _MAX_COMPILED_FRAME_ROWS:
            feed = RawFeed(self._model, self._fitted, [source], self._settings, False, self._transformation)
            scores = np.concatenate(
                [chunk.scores for chunk in feed.scored(self._engine, self._settings.batch_size)]
            )
            self._drift.add_pass(feed.unseen, len(scores))
            absent = feed.absent
        else:
            rows = self._reader.from_frame(source, context)
            scores = self._score_rows(rows, source.name)
            lacking = {
                name
                for n, name in enumerate(self.columns)
                if n not in rows.varying and rows.shared[n] is None
            }
            absent = lacking.intersection(self._fitted.workflow.optional_columns)
        for name in absent - self._reported_absent:
            self._reported_absent.add(name)
            log.warning(f"{source.name} has no values for {name!r}, whose features are now missing.")
        return scores

    def _score_rows(self, rows: Rows, name: str) -> np.ndarray:
        if not self._needs_engine:
            return self._compute(rows, name, SCORE)
        features = self._workflow.transform(rows, stops_early=True)
        _raise_first_problem(features, name)
        scores = self._score_on_engine(features, name)
        self._drift.add(self._workflow.count_ids(features), len(scores))
        return scores

    def _compute(self, rows: Rows, source: str, output: str) -> np.ndarray:
        """One output of the rows, computed on the calling thread."""
        values, features = self._online.score(rows, True, (output,))
        _raise_first_problem(features, source)
        self._drift.add(self._workflow.count_ids(features), len(values))
        return values

    def _score_on_engine(self, features: Features, name: str) -> np.ndarray:
        assert self._engine
        table = with_zero_labels(features.to_table(self._workflow.schema), self.labels)
        tables = [table.select(self._model.schema.columns)] if len(table) else []
        scored = finite(self._engine.score_tables(tables, name, self._settings.batch_size), name)
        return np.concatenate(
            [np.empty((0, len(self.labels)), np.float32), *(scores for _, scores in scored)]
        )

    @cached_property
    def _workflow(self) -> CompiledWorkflow:
        return CompiledWorkflow(self._fitted, self._transformation)

    @cached_property
    def _reader(self) -> RowReader:
        return RowReader(self._fitted, self._workflow.fields)

    @cached_property
    def _online(self) -> OnlineModel:
        return OnlineModel(
            self._model, self._workflow, self._weights, self._tables, self._settings.batch_size
        )

    def vocabulary(self, column: str) -> list[str]:
        """The values in the vocabulary of a categorical `column`, as text and in the order of their ids."""
        if column not in self._fitted.vocabularies:
            raise self._no_column_error(column, "with a vocabulary", self._fitted.vocabularies)
        return self._transformation.indexes[column].values.to_pylist()

    def embeddings(self, column: str, values: Iterable[Any]) -> np.ndarray:
        """Looks up the embedding vectors that the model uses for raw values of a categorical column.

        Args:
            column: The name of the column.
            values: Raw values, which may include unseen and missing ones.

        Returns:
            An array of shape `[values, width]`. If the column feeds several embedding tables, their vectors
                are concatenated.
        """
        schema = self._model.schema
        # The positions of a sequence are many slots with one offset.
        tables = dict.fromkeys(
            (table, offset)
            for table, (slots, offsets) in enumerate(zip(schema.sparse, schema.offsets, strict=True))
            for slot, offset in zip(slots, offsets, strict=True)
            if slot.name == column
        )
        if not tables:
            names = dict.fromkeys(slot.name for slot in schema.slots)
            raise self._no_column_error(column, "with embeddings", names)
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise SettingsError(f"embeddings takes a list of values, such as [{values!r}].")
        with error_context(Origin("the given values", unit="item"), column):
            items = as_array(values)
            items = without_padding(items) if self._fitted.workflow.trims_decimals else items
            ids = self._transformation.apply_chain(items, column).to_numpy().astype(np.int64)
        return np.hstack([self._tables[table].of(ids + offset) for table, offset in tables])

    @cached_property
    def _tables(self) -> list[StoredVectors]:
        return list(map(StoredVectors, self._weights.tables))

    def _no_column_error(self, column: str, kind: str, known: Iterable[str]) -> SettingsError:
        return SettingsError(
            f"the model has no column {column!r} {kind}.{suggestion(str(column), known)} "
            f"Choose from {listing(known)}."
        )


def _check_context(context: object) -> None:
    if context is not None and not isinstance(context, Mapping):
        raise SettingsError(f"context must be a dict of fields, not {type(context).__name__}.")


def _raise_first_problem(features: Features, name: str) -> None:
    if features.problems:
        row = min(features.problems)
        problem = features.problems[row]
        if problem.field is None:
            raise NonFiniteScoresError(problem.describe(f"{name}, row {row + 1}"))
        if problem.is_in_context:
            raise DataError(problem.describe(name))
        raise Origin(name).error(problem.field, problem.message, row)
