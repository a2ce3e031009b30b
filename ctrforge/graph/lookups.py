"""Embedding tables, and the lookups of categorical columns in them."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from ctrforge.data.schema import Slot
from ctrforge.errors import GraphError, suggestion
from ctrforge.graph.functions import concat, flatten
from ctrforge.graph.layers.base import check_size, checked_shapes
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.graph.sizing import usual_width
from ctrforge.graph.tensor import Tensor
from ctrforge.graph.tracing import current_trace


@dataclass(frozen=True)
class Categorical:
    """A selection of categorical columns, as `Inputs.sparse` returns it. Pass it to `embedding`.

    `len()` gives the number of columns. The attribute `slots` is internal to the graph builder, and may
    change.
    """

    slots: tuple[Slot, ...]

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def cardinalities(self) -> dict[str, int]:
        """The number of ids in each column, by the column's name, in order."""
        return {slot.name: slot.size for slot in self.slots}


@dataclass(frozen=True, eq=False)
class Table:
    """An embedding table for several lookups. Pass it to `embedding` in place of a width.

    A column that is looked up twice gets the same vectors both times. So do a sequence and the column whose
    ids it has.

    Arguments:
        dim: the width of each vector, at most 1024.
        init: "default" starts the vectors within ±0.05, and "cardinality" within ±sqrt(1 / the column's
            number of ids).
        shard_by: how the table is split over several GPUs: by column ("slot") or by "key". "key" needs the
            default `init`. A table in which several columns or positions share vectors is split by key.
        vectors: the vectors to start from, by a column's raw values: a file, a DataFrame, or a dict such as
            `{"sku1": [0.1, 0.2]}`. A file has a column of values, and either a column of lists or a column
            for each number. If the table serves several columns, the file's values must be under the name
            of one, or `vectors` must be a dict of such sources by column. Other values start as `init` says.
        trainable: False freezes the table, so that every vector stays as it starts.
    """

    dim: int
    init: Literal["default", "cardinality"] = "default"
    shard_by: Literal["slot", "key"] = "slot"
    _: KW_ONLY
    vectors: Any = field(default=None, repr=False)
    trainable: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.trainable, bool):
            raise GraphError(f"Table: trainable must be True or False, not {self.trainable!r}.")
        is_table = hasattr(self.vectors, "columns") or hasattr(self.vectors, "__arrow_c_stream__")
        if not (is_table or isinstance(self.vectors, str | os.PathLike | Mapping | None)):
            raise GraphError(
                f"Table: vectors can't be a {type(self.vectors).__name__}, which doesn't say whose they are.",
                "Give a file, a DataFrame, or a dict of vectors by raw value.",
            )
        if self.init not in ("default", "cardinality"):
            raise GraphError(f"embedding: init must be 'default' or 'cardinality', not {self.init!r}.")
        if self.shard_by not in Embedding.TYPES or (self.shard_by, self.init) == ("key", "cardinality"):
            raise GraphError(
                f"embedding: shard_by must be 'slot' or, with the default init, 'key'; not {self.shard_by!r}."
            )
        checked_shapes(Embedding(self.dim, shard_by=self.shard_by), [(1, 1)])


@dataclass(frozen=True)
class Lookup:
    """What the result of `embedding` stands for: a vector from a table for each of some slots."""

    table: Table
    slots: tuple[Slot, ...]
    combiner: str | None


@dataclass(frozen=True)
class Lengths:
    """What the result of `lengths` stands for: the counts of ids in some columns."""

    columns: tuple[str, ...]


def _check_categorical(function: str, columns: object) -> None:
    if not isinstance(columns, Categorical):
        raise GraphError(
            f"{function}: it takes categorical columns such as x.sparse, but got {type(columns).__name__}.",
            'To choose columns, write x.select("a", "b").sparse.',
        )


def embedding(
    columns: Categorical,
    dim: int | Table,
    *,
    combiner: Literal["sum", "mean"] | None = "sum",
    init: Literal["default", "cardinality"] = "default",
    shard_by: Literal["slot", "key"] = "slot",
) -> Tensor:
    """Looks categorical columns up in an embedding table, giving `[batch, columns, dim]`.

    Arguments:
        columns: the columns, such as `x.sparse`.
        dim: the width of each vector in a new table, at most 1024; or a `Table` that other lookups share.
        combiner: how the vectors of a list's ids are pooled: "sum" or "mean". With None, a list gives as many
            vectors as it can have items: that of the latest item first, and zeros after the oldest.
        init: how a new table's vectors start, as in `Table`.
        shard_by: how a new table is split over several GPUs, as in `Table`.
    """
    _check_categorical("embedding", columns)
    if isinstance(dim, Table):
        if (init, shard_by) != ("default", "slot"):
            raise GraphError("embedding: init and shard_by belong to the table.", "Give them to Table.")
        table = dim
    else:
        table = Table(dim, init, shard_by)
    table = current_trace().weights(f"embedding of width {table.dim}", table)
    if combiner not in ("sum", "mean", None):
        raise GraphError(f"embedding: the combiner must be 'sum' or 'mean', or None, not {combiner!r}.")
    slots = columns.slots
    if combiner is None:
        slots = tuple(item for slot in slots for item in _items(slot))
    if table.init == "cardinality":
        # HugeCTR starts vectors this way only in a table whose slots all have their own.
        if any(slot.position for slot in slots):
            raise GraphError("embedding: combiner=None needs the default init.", "Leave init out.")
        slots = tuple(replace(slot, ids_of=None) for slot in slots)
    result = Tensor((1, len(slots), table.dim))
    if slots:
        current_trace().pending[result] = Lookup(table, slots, combiner)
    return result


def _items(slot: Slot) -> list[Slot]:
    """Returns a slot for each item that a column can have in a row."""
    if not slot.is_list:
        return [slot]
    return [replace(slot, max_keys=1, position=position) for position in range(slot.max_keys)]


def lengths(columns: Categorical) -> Tensor:
    """Counts the ids that each row has in each of some categorical columns, giving `[batch, columns]`.

    It takes columns such as `x.select("history").sparse`. A column that is not a list always counts 1.
    """
    _check_categorical("lengths", columns)
    result = Tensor((1, len(columns)))
    if columns:
        current_trace().pending[result] = Lengths(tuple(slot.name for slot in columns.slots))
    return result


def sized_embeddings(
    columns: Categorical,
    widths: Mapping[str, int] | None = None,
    dim: int | None = None,
    *,
    combiner: Literal["sum", "mean"] = "sum",
) -> Tensor:
    """Embeds each column at a width of its own, giving `[batch, sum of the widths]`.

    Columns of the same width share a table, and are next to each other in the result.

    Arguments:
        columns: the columns, such as `x.sparse`.
        widths: the widths of some or all columns, by name.
        dim: the width of the columns that `widths` leaves out. By default, each gets NVTabular's width for
            its number of ids.
        combiner: how the vectors of a multi-hot column's ids are pooled: "sum" or "mean".
    """
    _check_categorical("sized_embeddings", columns)
    widths = widths or {}
    cardinalities = columns.cardinalities
    for name, width in widths.items():
        if name not in cardinalities:
            raise GraphError(
                f"widths: there is no categorical column {name!r}.{suggestion(str(name), cardinalities)}"
            )
        check_size(f"widths: that of {name!r}", width)
    tables: dict[int, list[Slot]] = {}
    for slot in columns.slots:
        default_width = usual_width(slot.size) if dim is None else dim
        tables.setdefault(widths.get(slot.name, default_width), []).append(slot)
    parts = [
        embedding(Categorical(tuple(slots)), width, combiner=combiner) for width, slots in tables.items()
    ]
    return concat(*map(flatten, parts)) if parts else Tensor((1, 0))
