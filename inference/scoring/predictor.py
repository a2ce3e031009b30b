"""Loads a saved model once, to score many tables of raw rows in Python."""

import os
import threading
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from ctrforge.data.decode import Origin
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.scorer import Scorer
from ctrforge.errors import ModelError, SettingsError, listing, suggestion
from ctrforge.io.paths import local_path
from ctrforge.log import log
from ctrforge.store.key_index import StoredVectors
from ctrforge.store.model import SavedModel
from inference.scoring.feeds import workflow_of
from inference.scoring.opening import no_workflow_message
from inference.scoring.raw_feed import RawFeed
from inference.settings import ScoringSettings
from preprocess.execution.raw_dataset import error_context
from preprocess.execution.transformation import Transformation
from preprocess.readers.arrow_types import as_array
from preprocess.readers.sources import as_sources
from preprocess.readers.values import without_padding


class Predictor:
    """A saved model that is loaded once, and then scores DataFrames of raw rows.

    The vocabularies are held in memory, and the embedding tables are memory-mapped. Several threads may share
    a Predictor. On the CPU, a forked process may use its parent's.

    Args:
        model_dir: The folder of a model that `train` saved, with its workflow.
        engine: "embedded", "hugectr", or "auto" for HugeCTR where it is installed and has a GPU.
        device: "cpu", "cuda", or "auto" for a GPU if there is one.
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
        self._settings = ScoringSettings.from_values({**given, "data": ()})
        root = local_path(self._settings.model_dir)
        model = SavedModel.find(root)
        fitted = workflow_of(model) if model else None
        if model is None or fitted is None:
            raise ModelError(f"{no_workflow_message(root, model)} Score a dataset with `predict`.")
        self._model = model
        self._fitted = fitted
        # One for each process, because a fork can copy a lock that another thread holds.
        self._locks: dict[int, threading.Lock] = {}
        # The optional columns whose absence has had its one warning.
        self._reported_absent: set[str] = set()
        built = {lookup: lookup.index() for lookup in set(fitted.lookups.values())}
        indexes = {name: built[lookup] for name, lookup in fitted.lookups.items()}
        self._transformation = Transformation(
            fitted.workflow, fitted.numeric_statistics, indexes, fitted.schema
        )
        self._scorer: Scorer = choose_engine(self._settings, "score").load(model)
        # Map the weights now, so that they stay this model's even if training later replaces the folder.
        self._weights = model.weights(mapped=True)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the labels that the model predicts, in the order of the columns of `score`."""
        return self._model.schema.labels

    def score(self, rows: Any) -> np.ndarray:
        """Scores raw rows, after transforming them with the model's workflow.

        Args:
            rows: A pandas or Polars DataFrame, or an Arrow table, with the model's feature columns.

        Returns:
            An array of shape `[rows]`, or `[rows, labels]` if the model has several labels.

        Raises:
            DataError: If a feature column is absent, or holds a value that can't be used.
        """
        if not hasattr(rows, "columns") and not hasattr(rows, "__arrow_c_stream__"):
            raise SettingsError(
                f"score takes a DataFrame, not {type(rows).__name__}. For files, use predict."
            )
        sources = [source for source in as_sources(rows, "given") if len(source.content)]
        scores = [np.empty((0, len(self.labels)), np.float32)]
        if sources:
            feed = RawFeed(
                self._model,
                self._fitted,
                sources,
                self._settings,
                labelled=False,
                transformation=self._transformation,
            )
            with self._locks.setdefault(os.getpid(), threading.Lock()):  # the engine reuses its buffers
                scores += [chunk.scores for chunk in feed.scored(self._scorer, self._settings.batch_size)]
            feed.unseen.warn(feed.name)
            for name in feed.absent - self._reported_absent:
                self._reported_absent.add(name)
                log.warning(f"{feed.name} has no values for {name!r}, whose features are now missing.")
        joined = np.concatenate(scores)
        return joined[:, 0] if len(self.labels) == 1 else joined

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
        tables = [
            (table, offset)
            for table, (slots, offsets) in enumerate(zip(schema.sparse, schema.offsets, strict=True))
            for slot, offset in zip(slots, offsets, strict=True)
            if slot.name == column
        ]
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
