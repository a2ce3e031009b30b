"""Connects a finished model function's lookups, lengths and parameters to the graph's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ctrforge.data.schema import Slot
from ctrforge.graph.arithmetic import AnyColumn, maximum
from ctrforge.graph.functions import concat
from ctrforge.graph.indexing import take
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.graph.lookups import Lengths, Lookup, Table
from ctrforge.graph.tensor import LayerCall, Tensor


@dataclass(frozen=True)
class Connections:
    """The graph's inputs, and the tensor that takes the place of each pending one."""

    tables: list[LayerCall]
    # The continuous columns, followed by the counts of ids in the columns `lengths`.
    dense: Tensor
    lengths: tuple[str, ...]
    replacements: dict[Tensor, Tensor]
    # The `vectors` of the tables that have them, by the table's position.
    vectors: dict[int, object]


def connect(pending: Mapping[Tensor, object], continuous: Tensor) -> Connections:
    """Makes one embedding layer for each table, and cuts every pending tensor out of the graph's inputs.

    `pending` has only the tensors that the model uses. `continuous` is the one that `Inputs` was given.
    """
    by_table: dict[Table, dict[Tensor, Lookup]] = {}
    counted: list[str] = []
    for tensor, meaning in pending.items():
        if isinstance(meaning, Lookup):
            by_table.setdefault(meaning.table, {})[tensor] = meaning
        elif isinstance(meaning, Lengths):
            counted += meaning.columns
    calls = [_table_call(table, list(lookups.values())) for table, lookups in by_table.items()]
    for call, lookups in zip(calls, by_table.values(), strict=True):
        counted += [slot.name for lookup in lookups.values() for slot in _summed_for_mean(lookup, call)]
    lengths = tuple(dict.fromkeys(counted))
    (width,) = continuous.shape
    dense = Tensor((1, width + len(lengths)))

    def counts(columns: Sequence[str]) -> Tensor:
        return take(dense, [width + lengths.index(name) for name in columns])

    replacements = {continuous: take(dense, range(width))}
    sources = [] if dense.empty else [dense]
    for call, (table, lookups) in zip(calls, by_table.items(), strict=True):
        vectors = Tensor((1, len(call.slots), table.dim), call)
        sources.append(vectors)
        for tensor, lookup in lookups.items():
            positions = [call.slots.index(slot) for slot in lookup.slots]
            if summed := _summed_for_mean(lookup, call):
                parts = [
                    vectors[:, [position]] / maximum(counts([slot.name]), 1)
                    if slot in summed
                    else vectors[:, [position]]
                    for slot, position in zip(lookup.slots, positions, strict=True)
                ]
                replacements[tensor] = concat(*parts, axis=1)
            else:
                replacements[tensor] = vectors[:, positions]
    for tensor, meaning in pending.items():
        if isinstance(meaning, Lengths):
            replacements[tensor] = counts(meaning.columns)
        elif isinstance(meaning, AnyColumn) and sources:
            replacements[tensor] = sources[0][(slice(None), *[0] * len(sources[0].shape))]
    given = {n: table.vectors for n, table in enumerate(by_table) if table.vectors is not None}
    return Connections(calls, dense, lengths, replacements, given)


def _is_pooled(slot: Slot) -> bool:
    return slot.is_list and slot.position is None


def _table_call(table: Table, lookups: Sequence[Lookup]) -> LayerCall:
    """Returns the one embedding layer that serves all of a table's lookups."""
    # Slots share their vectors only if they are neighbours.
    by_vocabulary: dict[str, list[Slot]] = {}
    for slot in dict.fromkeys(slot for lookup in lookups for slot in lookup.slots):
        by_vocabulary.setdefault(slot.vocabulary, []).append(slot)
    slots = tuple(slot for group in by_vocabulary.values() for slot in group)
    pooling = [lookup for lookup in lookups if any(map(_is_pooled, lookup.slots))] or lookups
    combiner = "mean" if all(lookup.combiner == "mean" for lookup in pooling) else "sum"
    # A key that can occur in several slots must be on the same GPU for all of them.
    shard_by = "key" if len(by_vocabulary) < len(slots) else table.shard_by
    sizes = tuple(slot.size for slot in slots) if table.init == "cardinality" else ()
    return LayerCall(Embedding(table.dim, combiner, shard_by, sizes, table.trainable), (), slots)


def _summed_for_mean(lookup: Lookup, call: LayerCall) -> list[Slot]:
    """Returns the lists whose mean a lookup wants, from a table that sums for another lookup's sake."""
    assert isinstance(call.layer, Embedding)
    if lookup.combiner != "mean" or call.layer.combiner == "mean":
        return []
    return list(filter(_is_pooled, lookup.slots))
