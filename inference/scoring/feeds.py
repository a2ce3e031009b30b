"""A model with the rows to score, which come as a stream of pieces."""

import collections
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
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
from preprocess.readers.block import find_columns
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.storage import read_workflow

_PIECE_ROWS = 16_384


@dataclass(frozen=True)
class Piece:
    """Consecutive rows. `columns` are the further ones that were asked for."""

    labels: np.ndarray
    scores: np.ndarray
    columns: dict[str, pa.ChunkedArray]


def workflow_of(model: Model) -> FittedWorkflow | None:
    if isinstance(model, SavedModel) and model.has_workflow:
        return read_workflow(model.workflow_folder(WORKFLOW_FORMAT))
    return None


class Feed(ABC):
    """`unseen` and `skipped` describe the latest pass."""

    is_raw: bool
    files: Sequence[Path] = ()
    skipped = 0

    def __init__(self, model: Model, fitted: FittedWorkflow | None, name: str) -> None:
        self.model, self.fitted, self.name = model, fitted, name
        self.unseen = Unseen(model, fitted)

    def scored(self, scorer: Scorer, batch_size: int, columns: Sequence[str] = ()) -> Iterator[Piece]:
        """Every row once, in order."""
        self.unseen = Unseen(self.model, self.fitted)
        stream, tables = self._pass(scorer, batch_size, columns)
        ahead: list[pa.Table] = []
        for labels, scores in _gathered(finite(stream, self.name)):
            while columns and sum(map(len, ahead)) < len(scores):
                ahead.append(next(tables).rename_columns(columns))
            table = pa.concat_tables(ahead) if columns else pa.table({})
            ahead = [table.slice(len(scores))]
            yield Piece(labels, scores, {name: table[name][: len(scores)] for name in columns})
        collections.deque(tables, maxlen=0)

    @abstractmethod
    def _pass(
        self, scorer: Scorer, batch_size: int, columns: Sequence[str]
    ) -> tuple[Iterable[Scored], Iterator[pa.Table]]:
        """The scores, and the further columns of at least the rows that have been scored."""


def _gathered(stream: Iterable[Scored]) -> Iterator[Scored]:
    """So that a small batch size doesn't slow all that follows."""
    held: list[Scored] = []
    rows = 0
    for scored in stream:
        held.append(scored)
        if (rows := rows + len(scored[0])) >= _PIECE_ROWS:
            yield _joined(held)
            held, rows = [], 0
    if held:
        yield _joined(held)


def _joined(parts: Sequence[Scored]) -> Scored:
    return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])


class DatasetFeed(Feed):
    is_raw = False

    def __init__(self, model: Model, data: Dataset) -> None:
        model.provenance.check_same(data.provenance, f"the model in {model.root}", str(data.source))
        super().__init__(model, workflow_of(model), str(data.source))
        self.data, self.files = data, [part.path for part in data.parts]

    def _pass(
        self, scorer: Scorer, batch_size: int, columns: Sequence[str]
    ) -> tuple[Iterable[Scored], Iterator[pa.Table]]:
        chosen = [self._own_names(part.columns, columns) for part in self.data.parts]

        def tables() -> Iterator[pa.Table]:
            fields = None
            for part, names in zip(self.data.parts, chosen, strict=True):
                if not (read := list(dict.fromkeys([*names, *self.unseen.columns]))):
                    return
                with open_parquet(part.path, buffer_size=1 << 16) as file:
                    for rows in file.iter_batches(_PIECE_ROWS, columns=read, use_threads=False):
                        self.unseen.add(table := pa.Table.from_batches([rows]))
                        table = table.select(names).rename_columns(columns)
                        fields = fields or table.schema
                        yield table.cast(fields)

        return scorer.score(self.data, batch_size), tables()

    def _own_names(self, found: Sequence[str], columns: Sequence[str]) -> list[str]:
        try:
            return [found[find_columns(found, [name], self.name)[0]] for name in columns]
        except DataError as error:
            raise DataError(error.cause, "Give the raw files, or preprocess with --keep_columns.") from None
