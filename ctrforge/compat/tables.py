"""A script's embedding tables, and the way from its sparse inputs to each table's keys.

The engine gives each table one sparse input of its own. In a script, tables come in any order, and one table
may serve several lookups. So the lookups of a table become the bags of that table's input.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctrforge.compat.errors import ScriptError
from ctrforge.data.batch import Batch, Keys, offsets_of
from ctrforge.errors import DataError, listing
from ctrforge.graph.graph import DataLayer, Node, SparseInput
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.graph.sizing import TableSize
from ctrforge.optimizer import Optimizer
from ctrforge.store.key_layout import space_offsets


@dataclass(frozen=True)
class Lookup:
    """One use of a table: the sparse input that it reads, and that input's position in the script's Input."""

    source: SparseInput
    position: int
    # Whether each key of the input's one slot gets a bag to itself, so that no vectors are pooled.
    is_unpooled: bool = False

    @classmethod
    def of(cls, data: DataLayer, name: str) -> "Lookup":
        """The pooled lookup of the sparse input with this name."""
        names = [source.name for source in data.sparse]
        if name not in names:
            raise ScriptError(f"an embedding reads {name!r}, but the sparse inputs are {listing(names)}.")
        return cls(data.sparse[names.index(name)], names.index(name))

    @property
    def max_keys(self) -> tuple[int, ...]:
        """The most keys in each of the lookup's bags."""
        return (1,) * self.source.max_keys[0] if self.is_unpooled else self.source.max_keys

    def keys(self, batch: Batch) -> Keys:
        """The lookup's bags of keys in a batch of the script's inputs."""
        keys = batch.sparse[self.position]
        if not self.is_unpooled:
            return keys
        lengths, bags = np.diff(keys.cell_offsets()), len(self.max_keys)
        if lengths.max(initial=0) > bags:
            raise DataError(
                f"a row has {lengths.max()} keys for {self.source.name!r}, whose nnz_per_slot is {bags}. "
                "Raise nnz_per_slot, or shorten the lists."
            )
        return Keys(keys.values, bags, offsets_of(np.arange(bags) < lengths[:, None]))


@dataclass(frozen=True)
class ScriptTable:
    """An embedding table that a script has added, with the lookups that read it."""

    node: Node[Embedding]
    lookups: tuple[Lookup, ...]
    optimizer: Optimizer
    size: TableSize
    # Whether HugeCTR holds the table as an array, in which even an untrained row has its initial vector.
    is_array: bool = False
    # For each slot, the number of ids that the table has rows for. Without them, any key is allowed.
    id_counts: tuple[int, ...] = ()
    # Whether the table itself adds slot offsets to the ids, as the Hybrid embedding does.
    adds_offsets: bool = False
    # The number of GPUs that each hold their own row for an equal key.
    key_spaces: int = 1
    # The bound of new rows' values, in place of the layer's.
    initial_limit: float | None = None

    @property
    def source(self) -> SparseInput:
        """The table's own sparse input, which has the bags of all its lookups."""
        return SparseInput(self.node.bottoms[0], tuple(n for lookup in self.lookups for n in lookup.max_keys))

    def keys(self, batch: Batch) -> Keys:
        """The table's keys in a batch of the script's inputs."""
        keys = _side_by_side([lookup.keys(batch) for lookup in self.lookups])
        if not self.id_counts and self.key_spaces == 1:
            return keys
        slots = slots_of(keys)
        values = keys.values + space_offsets(slots, self.key_spaces)
        if self.id_counts:
            self._check_ids(keys.values, slots)
        if self.adds_offsets:
            values += offsets_of(np.array(self.id_counts))[slots]
        return replace(keys, values=values)

    def _check_ids(self, ids: np.ndarray, slots: np.ndarray) -> None:
        """Raises DataError for an id that has no row, where HugeCTR would read other memory."""
        strays = np.flatnonzero((ids < 0) | (ids >= np.array(self.id_counts)[slots]))
        if len(strays):
            slot = slots[strays[0]]
            places = [
                f"slot {n} of {lookup.source.name!r}" if self.adds_offsets else repr(lookup.source.name)
                for lookup in self.lookups
                for n in range(len(lookup.max_keys))
            ]
            raise DataError(
                f"{places[slot]} has the key {ids[strays[0]]}, but its table takes keys from 0 to "
                f"{self.id_counts[slot] - 1}. Enlarge the table, or give keys without slot offsets."
            )


def slots_of(keys: Keys) -> np.ndarray:
    """The slot of each key."""
    lengths = np.diff(keys.cell_offsets())
    return np.repeat(np.arange(len(lengths)) % keys.slot_count, lengths)


def for_tables(batch: Batch, tables: Sequence[ScriptTable]) -> Batch:
    """Turns a batch of the script's sparse inputs into one that has each table's keys."""
    return replace(batch, sparse=tuple(table.keys(batch) for table in tables))


def _side_by_side(parts: Sequence[Keys]) -> Keys:
    """Joins the slots of several inputs, row by row."""
    if len(parts) == 1:
        return parts[0]
    lengths = [np.diff(part.cell_offsets()).reshape(-1, part.slot_count) for part in parts]
    rows = np.concatenate([np.repeat(np.arange(len(counts)), counts.sum(axis=1)) for counts in lengths])
    values = np.concatenate([part.values for part in parts])[np.argsort(rows, kind="stable")]
    return Keys(values, sum(part.slot_count for part in parts), offsets_of(np.hstack(lengths)))
