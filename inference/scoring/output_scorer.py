"""Computes a model's named outputs for whole datasets and files, with the network that serves requests."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import Origin, decode
from ctrforge.data.parquet import open_parquet
from ctrforge.data.schema import Schema, Slot
from ctrforge.engines.scorer import Scorer
from ctrforge.metrics.stream import Scored
from ctrforge.store.key_index import StoredVectors
from ctrforge.store.model import Model
from inference.scoring.network import Network
from preprocess.compiled.workflow import Features

# The size of a column that is only counted, whose ids are never looked up.
_ANY_SIZE = 2**62


class OutputScorer(Scorer):
    """A `Scorer` that gives some outputs side by side, in place of the scores. It gives no labels.

    The rows need only the columns that those outputs depend on.
    """

    def __init__(self, model: Model, outputs: Sequence[str]) -> None:
        self.schema = schema = model.schema
        slots = {name: Slot(name, _ANY_SIZE) for name in schema.lengths}
        slots.update({slot.name: replace(slot, position=None) for slot in schema.slots})
        self._given = Schema((), schema.dense, (tuple(slots.values()),))
        weights = model.weights(mapped=True)
        tables = list(map(StoredVectors, weights.tables))
        self._network = Network(model.graph, schema, weights, tables, self._given, outputs)
        self._columns = self._network.subgraph.columns

    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        assert max_batches is None
        for part in data.parts:
            with open_parquet(part.path) as file:
                batches = file.iter_batches(batch_size, columns=sorted(self._columns), use_threads=False)
                tables = (pa.Table.from_batches([rows]) for rows in batches)
                yield from self.score_tables(tables, str(part.path), batch_size)

    def score_tables(self, tables: Iterable[pa.Table], source: str, batch_size: int) -> Iterator[Scored]:
        first = 1
        for table in tables:
            for start in range(0, len(table), batch_size):
                features = self._features(table.slice(start, batch_size), Origin(source, first + start))
                values = self._network.score(features)
                yield values[:, :0], values
            first += len(table)

    def _features(self, table: pa.Table, origin: Origin) -> Features:
        """The checked values of the needed columns. The other columns get zeros and empty bags."""
        given = self._given
        dense = np.zeros((len(table), len(given.dense)), np.float32)
        names = tuple(name for name in given.dense if name in self._columns)
        dense[:, list(map(given.dense.index, names))] = decode(table, Schema((), names, ()), origin).dense
        bags = np.zeros((len(table), len(given.slots), 2), np.int64)
        ids = [np.empty(0, np.int64)]
        for position, slot in enumerate(given.slots):
            if slot.name in self._columns:
                (keys,) = decode(table, Schema((), (), ((slot,),), self.schema.key_limit), origin).sparse
                offsets = keys.cell_offsets() + sum(map(len, ids))
                bags[:, position] = np.stack([offsets[:-1], offsets[1:]], axis=1)
                ids.append(keys.values.astype(np.int64))
        return Features(dense, bags, np.concatenate(ids))
