"""A saved model in Python, loaded once to score many tables."""

import os
import threading
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from ctrforge.data.decode import Origin
from ctrforge.engines import choose_engine
from ctrforge.engines.scorer import Scorer
from ctrforge.errors import ModelError, SettingsError, listing, suggestion
from ctrforge.io.paths import local_path
from ctrforge.store.key_index import StoredVectors
from ctrforge.store.model import SavedModel
from inference.scoring.feeds import workflow_of
from inference.scoring.opening import without_workflow
from inference.scoring.raw_feed import RawFeed
from inference.settings import ScoringSettings
from preprocess.execution.raw_dataset import error_context
from preprocess.readers.sources import as_array, as_sources
from preprocess.workflow.fitted import Transformation


class Predictor:
    """A folder that `train` wrote, with its vocabularies in memory and its tables mapped from disk.

    The settings are those of `ctrforge predict`. Threads may share one.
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
        if model is None or (fitted := workflow_of(model)) is None:
            raise ModelError(f"{without_workflow(root, model)} Score a dataset with `predict`.")
        self._model, self._fitted, self._lock = model, fitted, threading.Lock()
        indexes = {name: vocabulary.index() for name, vocabulary in fitted.vocabularies.items()}
        self._work = Transformation(fitted.workflow, fitted.small_statistics, indexes, fitted.schema)
        self._scorer: Scorer = choose_engine(self._settings, "score").load(model)
        # Mapped now, so that they stay this model's if the folder is trained into again.
        self._weights = model.weights(mapped=True)

    @property
    def labels(self) -> tuple[str, ...]:
        """What the model predicts, in the order of the scores' columns."""
        return self._model.schema.labels

    def score(self, rows: Any) -> np.ndarray:
        """For a DataFrame or Arrow table of raw rows: `[rows]`, or `[rows, labels]` for several labels."""
        if not hasattr(rows, "columns") and not hasattr(rows, "__arrow_c_stream__"):
            raise SettingsError(
                f"score takes a DataFrame, not {type(rows).__name__}. For files, use predict."
            )
        sources = [own for own in as_sources(rows, "given") if len(own.content)]
        scores = [np.empty((0, len(self.labels)), np.float32)]
        if sources:
            feed = RawFeed(
                self._model, self._fitted, sources, self._settings, labelled=False, work=self._work
            )
            with self._lock:  # the engine reuses its buffers
                scores += [piece.scores for piece in feed.scored(self._scorer, self._settings.batch_size)]
            feed.unseen.warn(feed.name)
        joined = np.concatenate(scores)
        return joined[:, 0] if len(self.labels) == 1 else joined

    def vocabulary(self, column: str) -> list[str]:
        """The column's values that have ids of their own, in the order of those."""
        if column not in self._work.indexes:
            raise self._no_column(column, "with a vocabulary", self._work.indexes)
        return self._work.indexes[column].values.to_pylist()

    def embeddings(self, column: str, values: Iterable[Any]) -> np.ndarray:
        """`[values, width]`: what the model reads for each raw value, and for an unseen or missing one too.

        A column in several tables gives their vectors side by side.
        """
        schema = self._model.schema
        places = [
            (table, offset)
            for table, (slots, offsets) in enumerate(zip(schema.sparse, schema.offsets, strict=True))
            for slot, offset in zip(slots, offsets, strict=True)
            if slot.name == column
        ]
        if not places:
            raise self._no_column(column, "with embeddings", dict.fromkeys(s.name for s in schema.slots))
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise SettingsError(f"embeddings takes a list of values, such as [{values!r}].")
        with error_context(Origin("the given values", unit="item"), column):
            ids = self._work.through(as_array(values), column).to_numpy().astype(np.int64)
        return np.hstack([self._tables[table].of(ids + offset) for table, offset in places])

    @cached_property
    def _tables(self) -> list[StoredVectors]:
        return list(map(StoredVectors, self._weights.tables))

    def _no_column(self, column: str, kind: str, known: Iterable[str]) -> SettingsError:
        return SettingsError(
            f"the model has no column {column!r} {kind}.{suggestion(str(column), known)} "
            f"Choose from {listing(known)}."
        )
