"""Pairs a model with the rows that it is to score, and streams the scores in chunks."""

import collections
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.dataset import Dataset
from ctrforge.data.parquet import open_parquet
from ctrforge.engines.scorer import Scorer
from ctrforge.errors import DataError
from ctrforge.metrics.stream import Scored, finite
from ctrforge.store.model import WORKFLOW_FORMAT, Model, SavedModel
from inference.scoring.unseen import Unseen
from preprocess.readers.block import find_columns, matches, rejoin_names
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.storage import read_workflow

_PIECE_ROWS = 16_384


@dataclass(frozen=True)
class ScoredChunk:
    """The labels and scores of consecutive rows, with the extra `columns` that the caller asked for."""

    labels: np.ndarray
    scores: np.ndarray
    columns: dict[str, pa.ChunkedArray]


def workflow_of(model: Model) -> FittedWorkflow | None:
    """The fitted workflow that is saved with a model, or None if the model has none."""
    if isinstance(model, SavedModel) and model.has_workflow:
        return read_workflow(model.workflow_folder(WORKFLOW_FORMAT))
    return None


class Feed(ABC):
    """A model together with the rows that it is to score: a preprocessed dataset, or raw data.

    `name` and `files` identify the input. `unseen` and `skipped` count the unseen values and the skipped rows
    of the latest pass.
    """

    is_raw: bool
    files: Sequence[Path] = ()
    skipped = 0
    # The input's column of row weights, if it has one. `scored` gives it as numbers.
    weight: str | None = None
    # If set, a pass calls it with each table of rows that has the model's input columns.
    observer: Callable[[pa.Table], None] | None = None

    def __init__(self, model: Model, fitted: FittedWorkflow | None, name: str) -> None:
        self.model = model
        self.fitted = fitted
        self.name = name
        self.unseen = Unseen(model, fitted)

    def is_transformed(self, column: str) -> bool:
        """Whether the input holds a column as a feature of a dataset, and so not as it was written."""
        schema = self.fitted.schema if self.fitted else self.model.schema
        features = [*schema.categorical, *schema.dense]
        return not self.is_raw and bool(matches(features, column))

    def scored(self, scorer: Scorer, batch_size: int, columns: Sequence[str] = ()) -> Iterator[ScoredChunk]:
        """Scores every row once, and yields the scores in the rows' order with the input's `columns`."""
        self.unseen = Unseen(self.model, self.fitted)
        stream, tables = self._score_pass(scorer, batch_size, columns)
        buffered: list[pa.Table] = []
        for labels, scores in _merge_batches(finite(stream, self.name)):
            while columns and sum(map(len, buffered)) < len(scores):
                buffered.append(next(tables).rename_columns(columns))
            table = pa.concat_tables(buffered) if columns else pa.table({})
            buffered = [table.slice(len(scores))]
            yield ScoredChunk(labels, scores, {name: table[name][: len(scores)] for name in columns})
        # Read to the end, so that all unseen values are counted.
        collections.deque(tables, maxlen=0)

    @abstractmethod
    def whole_names(self, names: Sequence[str]) -> list[str]:
        """Puts together again the input's column names that a flag's list divided at their commas."""

    @abstractmethod
    def _score_pass(
        self, scorer: Scorer, batch_size: int, columns: Sequence[str]
    ) -> tuple[Iterable[Scored], Iterator[pa.Table]]:
        """Starts a pass, and returns the stream of scored batches and a stream of tables of `columns`.

        At any time, the tables that can be taken cover at least the rows that have been scored.
        """


def _merge_batches(stream: Iterable[Scored]) -> Iterator[Scored]:
    """Merges scored batches into larger ones, so that a small batch size doesn't slow the later steps."""
    batches: list[Scored] = []
    rows = 0
    for scored in stream:
        batches.append(scored)
        rows += len(scored[0])
        if rows >= _PIECE_ROWS:
            yield _concatenate(batches)
            batches = []
            rows = 0
    if batches:
        yield _concatenate(batches)


def _concatenate(parts: Sequence[Scored]) -> Scored:
    return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])


class DatasetFeed(Feed):
    """A feed of a preprocessed dataset, which must have been made with the model's workflow."""

    is_raw = False

    def __init__(self, model: Model, data: Dataset) -> None:
        model.provenance.check_same(data.provenance, f"the model in {model.root}", str(data.source))
        super().__init__(model, workflow_of(model), str(data.source))
        self.data = data
        self.files = [part.path for part in data.parts]
        self.weight = data.weight

    def whole_names(self, names: Sequence[str]) -> list[str]:
        return rejoin_names(names, self.data.parts[0].columns)

    def _score_pass(
        self, scorer: Scorer, batch_size: int, columns: Sequence[str]
    ) -> tuple[Iterable[Scored], Iterator[pa.Table]]:
        chosen = [self._names_in_file(part.columns, columns) for part in self.data.parts]

        def tables() -> Iterator[pa.Table]:
            fields = None
            for part, names in zip(self.data.parts, chosen, strict=True):
                observed = self.model.schema.columns if self.observer else ()
                read = list(dict.fromkeys([*names, *self.unseen.columns, *observed]))
                if not read:
                    return
                with open_parquet(part.path, buffer_size=1 << 16) as file:
                    for rows in file.iter_batches(_PIECE_ROWS, columns=read, use_threads=False):
                        table = pa.Table.from_batches([rows])
                        self.unseen.add(table)
                        if self.observer:
                            self.observer(table)
                        table = table.select(names).rename_columns(columns)
                        fields = fields or table.schema
                        yield table.cast(fields)

        return scorer.score(self.data, batch_size), tables()

    def _names_in_file(self, found: Sequence[str], columns: Sequence[str]) -> list[str]:
        """How a file with the columns `found` spells each of `columns`."""
        try:
            return [found[find_columns(found, [name], self.name)[0]] for name in columns]
        except DataError as error:
            raise DataError(error.cause, "Give the raw files, or preprocess with --keep_columns.") from None
