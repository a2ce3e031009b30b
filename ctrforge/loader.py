"""A PyTorch IterableDataset that feeds a preprocessed dataset to a model of your own."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from ctrforge.data.batch import Batch, Keys, offsets_of, rebatched
from ctrforge.data.buffers import joined, taken
from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import Origin, decode_floats, decode_ids, decode_labels, decode_weights, stacked_ids
from ctrforge.data.reader import Reader, Window
from ctrforge.data.schema import Schema
from ctrforge.errors import SettingsError, listing, suggestion
from ctrforge.io.paths import local_path
from ctrforge.runtime.environment import usable_cores

__all__ = ["Batches"]
Columns = dict[str, torch.Tensor | tuple[torch.Tensor, torch.Tensor]]
# One thread decodes millions of rows a second, and each holds a window of rows in memory.
_CORES_PER_THREAD, _MAX_THREADS = 4, 4


class _ColumnReader(Reader):
    """A Reader that keeps columns apart. A batch has the list columns as `sparse`, all others as `extras`."""

    def _convert(self, table: pa.Table, origin: Origin) -> Batch:
        schema, lists = self._schema, []
        columns: dict[str, np.ndarray] = {}
        singles = [slot for slot in schema.slots if not slot.is_list]
        if (stacked := stacked_ids(table, singles)) is not None:
            columns.update(zip((slot.name for slot in singles), stacked, strict=True))
        for slot in (slot for slot in schema.slots if slot.name not in columns):
            ids, lengths = decode_ids(table, slot, schema, origin)
            if slot.is_list:
                lists.append(Keys(ids, 1, None if lengths is None else offsets_of(lengths)))
            elif lengths is None:
                columns[slot.name] = ids
            else:
                raise origin.error(slot.name, "it holds lists, unlike in the first file. Preprocess again.")
        columns.update(
            zip(schema.dense, decode_floats(table, schema.dense, origin, row_major=False).T, strict=True)
        )
        columns.update(zip(schema.labels, decode_labels(table, schema, origin).T, strict=True))
        if schema.weight:
            columns[schema.weight] = decode_weights(table, schema.weight, origin)
        nothing = np.empty((len(table), 0), np.float32)
        return Batch(nothing, nothing, tuple(lists), columns)

    def read(self, window: Window) -> Batch:
        """A copy of a window's rows, even without shuffling, because the user may write to a batch."""
        parts, order = [self._cached(piece) for piece in window.pieces], window.order()
        # Column by column, so that each is shuffled while it is in the processor's cache.
        columns = {
            name: taken(joined([part.extras[name] for part in parts]), order) for name in parts[0].extras
        }
        rest = Batch.join([replace(part, extras={}) for part in parts]).take(order)
        return replace(rest, extras=columns)


class Batches(IterableDataset[Columns]):
    """An IterableDataset over one epoch of a dataset, in batches that map column names to tensors.

    A list column gives a pair of ids and offsets. `categorical`, `continuous` and `labels` default to all
    columns of that kind. `rank` and `world_size` default to those of `torch.distributed`.

    If the dataset has row weights, `weight` names their column, and every batch has it. `negative_rate` is
    the share of the negative rows that preprocessing kept. A missing label is NaN.
    """

    def __init__(
        self,
        data: str | os.PathLike[str],
        batch_size: int,
        *,
        categorical: Sequence[str] | None = None,
        continuous: Sequence[str] | None = None,
        labels: Sequence[str] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        dataset = Dataset.open(local_path(data))
        self.categorical = _select_columns(categorical, dataset.categorical, "categorical")
        self.continuous = _select_columns(continuous, dataset.dense, "continuous")
        self.labels = _select_columns(labels, dataset.labels, "label")
        self.weight = dataset.weight
        self.negative_rate = dataset.negative_rate
        if not self.categorical and not self.continuous:
            raise SettingsError("no feature column is chosen. Name one in `categorical` or `continuous`.")
        has_group = distributed.is_available() and distributed.is_initialized()
        rank = (distributed.get_rank() if has_group else 0) if rank is None else rank
        world_size = (distributed.get_world_size() if has_group else 1) if world_size is None else world_size
        if batch_size < 1 or seed < 0 or not 0 <= rank < world_size:
            raise SettingsError(
                "batch_size must be at least 1, seed at least 0, and rank from 0 to world_size - 1."
            )

        slots = replace(dataset, categorical=self.categorical).schema().slots
        self.cardinalities = {slot.name: slot.size for slot in slots}
        self._lists = [slot.name for slot in slots if slot.is_list]
        schema = Schema(self.labels, self.continuous, (slots,), any_labels=True, weight=self.weight)
        schema = replace(schema, allows_missing_labels=bool(dataset.missing_labels))
        threads = min(max(usable_cores() // _CORES_PER_THREAD, 1), _MAX_THREADS)
        self._reader = _ColumnReader(dataset, schema, threads)
        self._first_row = dataset.rows * rank // world_size
        self._sizes = _batch_sizes(dataset.rows, batch_size, drop_last, rank, world_size)
        self._seed = seed if shuffle else None
        # In shared memory, so that a DataLoader's persistent workers see it change.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Selects the epoch, and with it the shuffled order of the rows. Call it before each epoch."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[Columns]:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        first, last = (len(self) * part // workers for part in (number, number + 1))
        sizes = self._sizes[first:last]
        start = self._first_row + sum(self._sizes[:first])
        windows = self._reader.windows_of_range(self._seed, int(self._epoch), start, sum(sizes))
        with closing(self._reader.read_ahead(windows)) as blocks:
            yield from map(self._as_columns, rebatched(blocks, sizes))

    def _as_columns(self, batch: Batch) -> Columns:
        columns: Columns = dict(zip(batch.extras, map(torch.from_numpy, batch.extras.values()), strict=True))
        if not self._lists:
            return columns
        for name, keys in zip(self._lists, batch.sparse, strict=True):
            columns[name] = torch.from_numpy(keys.values), torch.from_numpy(keys.cell_offsets())
        return {name: columns[name] for name in (*self.categorical, *columns)}  # categorical ones first


def _select_columns(names: Sequence[str] | None, present: Sequence[str], kind: str) -> tuple[str, ...]:
    """Checks the requested column names against those `present`. None selects all of them."""
    if names is None:
        return tuple(present)
    chosen = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
    for name in chosen:
        if name not in present:
            raise SettingsError(
                f"the data has no {kind} column {name!r}, only {listing(present)}.{suggestion(name, present)}"
            )
    return chosen


def _batch_sizes(rows: int, batch_size: int, drop_last: bool, rank: int, world_size: int) -> list[int]:
    """The size of each batch that one rank reads in an epoch.

    All ranks get the same number of batches, or one would wait for ever for the others' gradients.
    """
    fewest = rows // world_size
    rank_rows = rows * (rank + 1) // world_size - rows * rank // world_size
    if drop_last:
        return [batch_size] * (fewest // batch_size)
    count = math.ceil(math.ceil(rows / world_size) / batch_size)
    if fewest < count:
        raise SettingsError(
            f"{rows} rows don't give {world_size} ranks as many batches each. Pass drop_last=True."
        )
    # Each batch leaves at least one row for every later batch.
    ends = [min(number * batch_size, rank_rows - (count - number)) for number in range(count + 1)]
    return [stop - max(start, 0) for start, stop in itertools.pairwise(ends)]
