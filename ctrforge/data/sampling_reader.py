"""Reads user-item pairs, and follows each with negatives that are drawn afresh in every epoch."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from ctrforge.data.batch import Batch
from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import Origin, decode_compact
from ctrforge.data.negatives import Interactions
from ctrforge.data.reader import Piece, Reader
from ctrforge.data.schema import FIRST_ID, UNKNOWN_ID, Schema
from ctrforge.errors import DataError


class SamplingReader(Reader):
    """A training Reader that follows each user-item pair with `negatives` sampled negative rows.

    The samples depend on the seed, the epoch and the row alone.
    """

    def __init__(self, dataset: Dataset, schema: Schema, workers: int, negatives: int, seed: int) -> None:
        super().__init__(dataset, schema, workers)
        self._negatives = negatives
        self._seed = seed
        user, item = dataset.schema().slots
        self._columns = user.name, item.name, dataset.labels[0]
        self._pairs = Reader(dataset, Schema(dataset.labels, (), ((user,), (item,)), task="ranking"))
        self._item_offset = user.size
        self._piece_numbers = {
            (piece.path, piece.first_row): number for number, piece in enumerate(self._pieces)
        }
        users, items = map(np.concatenate, zip(*map(self._ids, self._pieces), strict=True))
        # The unknown item would only ever be a positive, and so would rank first for every user.
        if (items < FIRST_ID).any():
            raise DataError(
                f"{dataset.source} has items that its workflow doesn't know. Preprocess with --extend."
            )
        item_count = max(item.size - FIRST_ID, 1)
        self._interactions = Interactions.of(users, items - FIRST_ID, user.size, item_count)
        self._rows *= 1 + negatives
        self._pieces = [replace(piece, rows=piece.rows * (1 + negatives)) for piece in self._pieces]

    def _ids(self, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
        """The user ids and item ids of a piece's rows, which must all be positives."""
        rows = self._pairs.decode(piece)
        if not rows.labels.all():
            raise DataError(
                f"{piece.path} has negatives, as validation data does. Train on the pairs in train/."
            )
        return rows.sparse[0].values, rows.sparse[1].values - self._item_offset

    def _rows_in_epoch(self, piece: Piece, epoch: int) -> Batch:
        """A piece's pairs, each followed by the negatives drawn for it in this epoch."""
        users, items = self._ids(piece)
        number = self._piece_numbers[piece.path, piece.first_row]
        random = np.random.default_rng([self._seed, epoch, 0, 1 + number])
        free = self._interactions.free_counts(users)[:, None]
        positions = random.random((len(users), self._negatives)) * free
        # A user who has every item has only the unknown one left.
        drawn = np.where(free > 0, self._interactions.free_items(users, positions) + FIRST_ID, UNKNOWN_ID)
        labels = np.zeros((len(users), 1 + self._negatives), np.float32)
        labels[:, 0] = 1
        columns = [users.repeat(1 + self._negatives), np.column_stack([items, drawn]).ravel(), labels.ravel()]
        return decode_compact(pa.table(columns, names=self._columns), self._schema, Origin(str(piece.path)))
