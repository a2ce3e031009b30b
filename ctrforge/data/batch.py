"""The in-memory batch that the engines read: labels, dense features and each table's keys."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ctrforge.data.buffers import copied, empty, joined, taken

# The name of the rows' float32 weights among a batch's extras.
WEIGHTS = "weights"
# The key that stands for an empty bag in `PaddedKeys`.
NO_KEY = -1


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """The CSR offsets for the given lengths: 0, followed by their running sums."""
    offsets = empty((lengths.size + 1,), np.int64)
    offsets[0] = 0
    offsets[1:] = lengths.reshape(-1)
    np.cumsum(offsets, out=offsets)
    return offsets


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + length)` for each start and length."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


@dataclass(frozen=True)
class Keys:
    """One embedding table's keys for a batch, row by row and slot by slot.

    A bag is the keys of one slot in one row, as in `torch.nn.EmbeddingBag`. Bag `b` holds
    `values[offsets[b]:offsets[b + 1]]`. Without `offsets`, every bag holds one key.
    """

    values: np.ndarray
    slot_count: int
    offsets: np.ndarray | None = None

    def cell_offsets(self) -> np.ndarray:
        """The start of each bag in `values`, and the end of the last, even where `offsets` is None."""
        return np.arange(len(self.values) + 1) if self.offsets is None else self.offsets

    def take(self, rows: np.ndarray) -> "Keys":
        """The keys of the rows with the given numbers, in that order."""
        width = self.slot_count
        if self.offsets is None:
            return type(self)(taken(self.values.reshape(-1, width), rows).reshape(-1), width)
        lengths = np.diff(self.offsets).reshape(-1, width)[rows]
        positions = spans(self.offsets[rows * width], lengths.sum(axis=1))
        return Keys(self.values[positions], width, offsets_of(lengths))

    def slice(self, start: int, stop: int) -> "Keys":
        """The keys of the rows from `start` up to `stop`."""
        width = self.slot_count
        if self.offsets is None:
            return type(self)(self.values[start * width : stop * width], width)
        offsets = self.offsets[start * width : stop * width + 1]
        return Keys(self.values[offsets[0] : offsets[-1]], width, offsets - offsets[0])

    def expanded(self) -> "Keys":
        """The same keys in the form that a model reads: as int64, and without padding."""
        values = self.values if self.values.dtype == np.int64 else copied(self.values, np.int64)
        return Keys(values, self.slot_count, self.offsets)

    @staticmethod
    def join(parts: Sequence["Keys"]) -> "Keys":
        """Concatenates the keys of several batches."""
        if len(set(map(type, parts))) > 1:
            parts = [part.expanded() for part in parts]
        values = joined([part.values for part in parts])
        if all(part.offsets is None for part in parts):
            return type(parts[0])(values, parts[0].slot_count)
        lengths = joined([np.diff(part.cell_offsets()) for part in parts])
        return Keys(values, parts[0].slot_count, offsets_of(lengths))


class PaddedKeys(Keys):
    """Bags of at most one key, with `NO_KEY` in each empty one. Only a compact batch has such keys.

    All rows have one length, which makes them quick to shuffle.
    """

    def expanded(self) -> Keys:
        is_present = self.values != NO_KEY
        return Keys(
            copied(self.values.compress(is_present), np.int64), self.slot_count, offsets_of(is_present)
        )


@dataclass(frozen=True)
class Batch:
    """A batch of rows, as a model reads them.

    `labels` and `dense` are float32 matrices. `sparse` has each table's int64 keys, with slot offsets added.
    `extras` has any further arrays by name, each with one entry for each row.

    Within the reader a batch is compact: its keys are int32 where they fit, and may be `PaddedKeys`.
    """

    labels: np.ndarray
    dense: np.ndarray
    sparse: tuple[Keys, ...]
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Batch":
        """A copy of the rows with the given numbers, in that order."""
        sparse = tuple(keys.take(rows) for keys in self.sparse)
        extras = {name: taken(values, rows) for name, values in self.extras.items()}
        return Batch(taken(self.labels, rows), taken(self.dense, rows), sparse, extras)

    def slice(self, start: int, stop: int) -> "Batch":
        """A view of the rows from `start` up to `stop`."""
        sparse = tuple(keys.slice(start, stop) for keys in self.sparse)
        extras = {name: values[start:stop] for name, values in self.extras.items()}
        return Batch(self.labels[start:stop], self.dense[start:stop], sparse, extras)

    def expanded(self) -> "Batch":
        """A compact batch in the form that a model reads."""
        return replace(self, sparse=tuple(keys.expanded() for keys in self.sparse))

    @staticmethod
    def join(parts: Sequence["Batch"]) -> "Batch":
        """Concatenates the rows of several batches."""
        if len(parts) == 1:
            return parts[0]
        return Batch(
            joined([part.labels for part in parts]),
            joined([part.dense for part in parts]),
            tuple(Keys.join(keys) for keys in zip(*(part.sparse for part in parts), strict=True)),
            {name: joined([part.extras[name] for part in parts]) for name in parts[0].extras},
        )


def rebatched(blocks: Iterable[Batch], size: int | Iterable[int]) -> Iterator[Batch]:
    """Regroups a stream of batches into batches of `size` rows, or of each of several sizes in turn.

    Only the last batch can be shorter.
    """
    blocks = iter(blocks)
    block: Batch | None = None
    start = 0
    for wanted in size if isinstance(size, Iterable) else itertools.repeat(size):
        parts: list[Batch] = []
        while wanted:
            if block is None or start == len(block):
                block, start = next(blocks, None), 0
                if block is None:
                    yield from [Batch.join(parts)] if parts else []
                    return
            if count := min(wanted, len(block) - start):
                parts.append(block.slice(start, start + count))
                start, wanted = start + count, wanted - count
        yield Batch.join(parts)
