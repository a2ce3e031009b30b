"""HugeCTR's embedding collections, as the engine's tables and the layers that cut out each lookup."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ctrforge.compat.errors import ScriptError, unsupported
from ctrforge.compat.limits import warn_once
from ctrforge.compat.optimizers import as_optimizer
from ctrforge.compat.parameters import EmbeddingTableConfig
from ctrforge.compat.tables import Lookup, ScriptTable
from ctrforge.errors import listing
from ctrforge.graph.graph import DataLayer, Node
from ctrforge.graph.layers.base import Layer, check_size
from ctrforge.graph.layers.elementwise import ReduceSum
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.graph.layers.routing import Concat, Reshape, Slice
from ctrforge.graph.sizing import TableSize, row_bytes
from ctrforge.optimizer import SCRIPT_KIND_NAMES, Optimizer

# Starts the names of the tensors that a collection needs inside, and that a script never sees.
INNER_PREFIX = "collection:"
_COMBINERS = ("sum", "average", "concat")


@dataclass(frozen=True)
class _LookupConfig:
    """The arguments of one lookup."""

    table: str
    bottom: str
    top: str
    combiner: str


class EmbeddingCollectionConfig:
    """HugeCTR's description of a group of tables, of the lookups that read them, and of their sharding.

    The constructor's arguments and `compression_strategy` only tune HugeCTR's speed, and have no effect.
    """

    def __init__(self, use_exclusive_keys: bool = False, comm_strategy: Any = None) -> None:
        self.tables: dict[str, EmbeddingTableConfig] = {}
        self.lookups: list[_LookupConfig] = []
        # The name of the one matrix that holds all results side by side, if the lookups came as lists.
        self.joined_top: str | None = None
        self.shard_matrix: Sequence[Sequence[str]] = ()
        self.shard_strategy: Sequence[tuple[str, Sequence[Any]]] = ()

    def embedding_lookup(self, table_config: Any, bottom_name: Any, top_name: str, combiner: Any) -> None:
        """Adds a lookup, or with lists several lookups whose results stand side by side in one matrix."""
        if not isinstance(table_config, list | tuple):
            return self._add(table_config, bottom_name, top_name, combiner)
        if self.lookups:
            raise ScriptError("an embedding_lookup with lists must be the first of its collection.")
        lists = table_config, bottom_name, combiner
        if any(isinstance(values, str) or len(values) != len(table_config) for values in lists):
            raise ScriptError("embedding_lookup needs a bottom name and a combiner for each table, as lists.")
        self.joined_top = top_name
        for number, (table, bottom, pooling) in enumerate(zip(*lists, strict=True)):
            self._add(table, bottom, f"{top_name}{number}", pooling)

    def _add(self, table: EmbeddingTableConfig, bottom: str, top: str, combiner: str) -> None:
        if combiner not in _COMBINERS:
            raise ScriptError(f"there is no combiner {combiner!r}. Choose from {listing(_COMBINERS)}.")
        first = self.tables.setdefault(table.name, table)
        if (first.max_vocabulary_size, first.ev_size) != (table.max_vocabulary_size, table.ev_size):
            raise ScriptError(f"two tables of different sizes are named {table.name!r}. Rename one of them.")
        self.lookups.append(_LookupConfig(table.name, bottom, top, combiner))

    def shard(self, shard_matrix: Any, shard_strategy: Any, compression_strategy: Any = None) -> None:
        """Says which tables each GPU holds, and which tables are split ("mp") or copied ("dp")."""
        self.shard_matrix = shard_matrix
        self.shard_strategy = shard_strategy


@dataclass
class Collection:
    """An embedding collection in a model. Its tables are in the order of their first use."""

    tables: dict[str, ScriptTable] = field(default_factory=dict)
    # For each table, the number of GPUs among which its keys are divided.
    shard_counts: dict[str, int] = field(default_factory=dict)
    # The layers that turn the tables' outputs into the lookups' results.
    nodes: list[Node[Layer]] = field(default_factory=list)


def build_collection(
    config: EmbeddingCollectionConfig, data: DataLayer, default_optimizer: Optimizer
) -> Collection:
    """Checks a collection's description, and builds its tables and layers."""
    if not config.lookups:
        raise ScriptError("the embedding collection is empty. Call its embedding_lookup first.")
    collection = Collection(shard_counts=_shard_counts(config))
    optimizers = {name: _optimizer(table, default_optimizer) for name, table in config.tables.items()}
    growing: set[str] = set()
    for _, names in _groups(config):
        if any(config.tables[name].max_vocabulary_size < 0 for name in names):
            growing.update(names)
        if len({optimizers[name] for name in names}) > 1:
            warn_once("HugeCTR refuses tables with different optimizers in one pair of shard_strategy.")

    for name, table in config.tables.items():
        if name not in growing:
            check_size(
                f"the max_vocabulary_size of table {name!r}, unless it is -1,", table.max_vocabulary_size
            )
        rows = 0 if name in growing else table.max_vocabulary_size
        uses = [lookup for lookup in config.lookups if lookup.table == name]
        collection.tables[name] = _table(table, rows, uses, data, optimizers[name])
        collection.nodes += _cut_out(collection.tables[name], uses, is_flat=config.joined_top is not None)
    if config.joined_top is not None:
        parts = tuple(INNER_PREFIX + lookup.top for lookup in config.lookups)
        # A Concat needs two inputs, so a single result is copied by a Slice.
        (first, *_) = collection.tables.values()
        layer = Concat() if len(parts) > 1 else Slice(((0, _width(first, 0, config.lookups[0])),))
        collection.nodes.append(Node(layer, parts, (config.joined_top,)))
    return collection


def _groups(config: EmbeddingCollectionConfig) -> list[tuple[str, list[str]]]:
    """Each pair of `shard_strategy`, with only the name of a table whose columns are split."""
    return [
        (placement, [entry if isinstance(entry, str) else entry[0] for entry in entries])
        for placement, entries in config.shard_strategy
    ]


def _shard_counts(config: EmbeddingCollectionConfig) -> dict[str, int]:
    """Checks the sharding, and returns the number of shards of each table."""
    placements = {name: placement for placement, names in _groups(config) for name in names}
    held = [name for names in config.shard_matrix for name in set(names)]
    for name in [*placements, *held]:
        if name not in config.tables:
            raise ScriptError(
                f"shard names the table {name!r}, but the lookups read {listing(list(config.tables))}."
            )
    for name in config.tables:
        if placements.get(name) not in ("mp", "dp") or name not in held:
            raise ScriptError(
                f"the table {name!r} is on no GPU. In the collection's shard call, list it in shard_matrix, "
                "and under 'mp' or 'dp' in shard_strategy."
            )
    return {name: held.count(name) if placements[name] == "mp" else 1 for name in config.tables}


def _optimizer(table: EmbeddingTableConfig, default: Optimizer) -> Optimizer:
    """A table's optimizer, which updates only the batch's rows whatever its update type."""
    if table.init_param_or_empty is not None:
        raise unsupported("EmbeddingTableConfig's init_param_or_empty")
    if table.opt_params_or_empty is None:
        return replace(default, update_type="local")
    return as_optimizer({**table.opt_params_or_empty.to_dict(), "update_type": "Local"})


def _table(
    config: EmbeddingTableConfig,
    rows: int,
    uses: Sequence[_LookupConfig],
    data: DataLayer,
    optimizer: Optimizer,
) -> ScriptTable:
    """Builds the table that serves these lookups. With 0 `rows`, it grows."""
    # A table pools all its bags alike. So beside an average, a sum is made from unpooled vectors.
    pooling = "average" if any(use.combiner == "average" for use in uses) else "sum"
    lookups = tuple(replace(Lookup.of(data, use.bottom), is_unpooled=use.combiner != pooling) for use in uses)
    for lookup in lookups:
        if len(lookup.source.max_keys) != 1:
            raise ScriptError(
                f"an embedding collection reads {lookup.source.name!r}, which has "
                f"{len(lookup.source.max_keys)} slots. Give each slot its own DataReaderSparseParam."
            )
    if rows and optimizer.kind not in ("sgd", "adagrad", "ftrl"):
        warn_once(
            f"HugeCTR refuses {SCRIPT_KIND_NAMES[optimizer.kind]} for a collection's table that has a size. "
            "Use SGD, AdaGrad or Ftrl, or a max_vocabulary_size of -1."
        )
    layer = Embedding(config.ev_size, "mean" if pooling == "average" else "sum", "key")
    name = f"{INNER_PREFIX}table:{config.name}"
    bags = sum(len(lookup.max_keys) for lookup in lookups)
    return ScriptTable(
        Node(layer, (f"{name}:keys",), (name,)),
        lookups,
        optimizer,
        TableSize(rows, row_bytes(layer, optimizer), workspace_mb=0),
        is_array=bool(rows),
        id_counts=(rows,) * bags if rows else (),
        initial_limit=math.sqrt(1 / rows) if rows else None,
    )


def _width(table: ScriptTable, number: int, use: _LookupConfig) -> int:
    """The width of the result of a table's lookup."""
    return table.node.layer.width * (len(table.lookups[number].max_keys) if use.combiner == "concat" else 1)


def _cut_out(table: ScriptTable, uses: Sequence[_LookupConfig], is_flat: bool) -> list[Node[Layer]]:
    """The layers that give each lookup's result, as `[batch, 1, width]`, or if `is_flat` as a matrix."""
    name, width = table.node.name, table.node.layer.width
    nodes: list[Node[Layer]] = []
    pieces = [name]
    if len(uses) > 1:
        ends = [0]
        for lookup in table.lookups:
            ends.append(ends[-1] + width * len(lookup.max_keys))
        pieces = [f"{name}:lookup{number}" for number in range(len(uses))]
        nodes.append(Node(Reshape(ends[-1]), (name,), (f"{name}:flat",)))
        nodes.append(Node(Slice(tuple(itertools.pairwise(ends))), (f"{name}:flat",), tuple(pieces)))
    for number, (use, lookup, piece) in enumerate(zip(uses, table.lookups, pieces, strict=True)):
        if use.combiner == "sum" and lookup.is_unpooled:
            nodes.append(Node(Reshape(width, len(lookup.max_keys)), (piece,), (f"{piece}:vectors",)))
            nodes.append(Node(ReduceSum(1), (f"{piece}:vectors",), (f"{piece}:sum",)))
            piece = f"{piece}:sum"
        top = INNER_PREFIX + use.top if is_flat else use.top
        nodes.append(Node(Reshape(_width(table, number, use), 0 if is_flat else 1), (piece,), (top,)))
    return nodes
