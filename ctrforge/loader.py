"""Feeds a dataset to a PyTorch model of your own. See docs/loader.md."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from ctrforge.data.batch import Batch
from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.errors import SettingsError, listing, suggestion
from ctrforge.io.paths import local_path
from ctrforge.runtime.prefetch import prefetched

__all__ = ["Batches"]
Columns = dict[str, torch.Tensor | tuple[torch.Tensor, torch.Tensor]]


class Batches(IterableDataset[Columns]):
    """One epoch of batches, each a tensor for every chosen column. A list column gives ids and offsets.

    Columns default to all of their kind. `rank` and `world_size` default to those of `torch.distributed`.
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
        self.categorical = _chosen(categorical, dataset.categorical, "categorical")
        self.continuous = _chosen(continuous, dataset.dense, "continuous")
        self.labels = _chosen(labels, dataset.labels, "label")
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
        # A group for each slot, so that every column's ids come apart.
        self._schema = Schema(self.labels, self.continuous, tuple((slot,) for slot in slots), any_labels=True)
        self._reader = Reader(dataset, self._schema)
        self._first_row = dataset.rows * rank // world_size
        self._sizes = _batch_sizes(dataset.rows, batch_size, drop_last, rank, world_size)
        self._seed = seed if shuffle else None
        # Shared, so that a DataLoader's persistent workers see it change.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch, for a new order of rows."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[Columns]:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        first, last = (len(self) * part // workers for part in (number, number + 1))
        sizes, start = self._sizes[first:last], self._first_row + sum(self._sizes[:first])
        windows = prefetched(
            map(self._reader.read, self._reader.stretch(self._seed, int(self._epoch), start, sum(sizes)))
        )
        parts: list[Batch] = []
        for size in sizes:
            while sum(map(len, parts)) < size:
                parts.append(next(windows))
            rows = Batch.join(parts)
            parts = [rows.slice(size, len(rows))]
            yield self._named(rows.slice(0, size))

    def _named(self, batch: Batch) -> Columns:
        columns: Columns = {}
        for (slot,), (offset,), keys in zip(
            self._schema.sparse, self._schema.offsets, batch.sparse, strict=True
        ):
            ids = torch.from_numpy(keys.values - offset)
            columns[slot.name] = (ids, torch.from_numpy(keys.cell_offsets())) if slot.is_list else ids
        for names, values in ((self.continuous, batch.dense), (self.labels, batch.labels)):
            columns.update(zip(names, torch.from_numpy(values.T.copy()), strict=True))
        return columns


def _chosen(names: Sequence[str] | None, present: Sequence[str], kind: str) -> tuple[str, ...]:
    chosen = (
        tuple(present)
        if names is None
        else (names,)
        if isinstance(names, str)
        else tuple(dict.fromkeys(names))
    )
    for name in chosen:
        if name not in present:
            raise SettingsError(
                f"the data has no {kind} column {name!r}, only {listing(present)}.{suggestion(name, present)}"
            )
    return chosen


def _batch_sizes(rows: int, batch_size: int, drop_last: bool, rank: int, world_size: int) -> list[int]:
    """Every rank gets as many batches, or one would wait for ever for the others' gradients."""
    fewest, own = rows // world_size, rows * (rank + 1) // world_size - rows * rank // world_size
    if drop_last:
        return [batch_size] * (fewest // batch_size)
    count = math.ceil(math.ceil(rows / world_size) / batch_size)
    if fewest < count:
        raise SettingsError(
            f"{rows} rows don't give {world_size} ranks as many batches each. Pass drop_last=True."
        )
    ends = [min(number * batch_size, own - (count - number)) for number in range(count + 1)]
    return [stop - max(start, 0) for start, stop in itertools.pairwise(ends)]
