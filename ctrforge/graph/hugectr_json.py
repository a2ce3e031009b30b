"""Converts a graph to and from the JSON that HugeCTR's `graph_to_json` writes."""

import contextlib
import json
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ctrforge.errors import GraphError
from ctrforge.graph.graph import DataLayer, Graph, Node, SparseInput
from ctrforge.graph.layers.base import LAYER_TYPES, Layer
from ctrforge.graph.sizing import TableSize
from ctrforge.optimizer import Optimizer


def graph_to_json(graph: Graph, optimizers: Sequence[Optimizer], sizes: Sequence[TableSize]) -> str:
    """Returns a graph as HugeCTR's JSON text. `optimizers` and `sizes` have an entry for each table."""
    tables = [node_to_json(table) for table in graph.tables]
    for entry, optimizer, size in zip(tables, optimizers, sizes, strict=True):
        entry["optimizer"] = optimizer.to_json()
        entry["sparse_embedding_hparam"].update(
            workspace_size_per_gpu_in_mb=size.workspace_mb,
            max_vocabulary_size_global=size.capacity * size.gpus,
        )
    layers = [_data_to_json(graph.data), *tables, *map(node_to_json, graph.nodes)]
    return json.dumps(_as_hugectr_numbers({"layers": layers}), indent=2, sort_keys=True)


def graph_from_json(content: dict[str, Any]) -> Graph:
    """Builds a graph from HugeCTR's parsed JSON."""
    with reading_graph():
        return Graph(*layers_from_json(content))


def layers_from_json(content: dict[str, Any]) -> tuple[DataLayer, list[Node]]:
    """Returns the data layer and all other nodes of HugeCTR's parsed JSON, in the file's order."""
    data, *entries = content["layers"]
    return data_from_json(data), [node_from_json(entry) for entry in entries]


@contextlib.contextmanager
def reading_graph() -> Iterator[None]:
    """A context manager that turns the error from a missing or mistyped JSON entry into a GraphError."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise GraphError(
            f"this is not a graph that ctrforge reads ({type(error).__name__}: {error})."
        ) from None


def _one_or_many(values: Sequence[Any]) -> Any:
    """Returns a single value bare and several as a list, as HugeCTR's JSON has them."""
    return values[0] if len(values) == 1 else list(values)


def _names(value: str | list[str]) -> tuple[str, ...]:
    """Returns the tensor names of a JSON entry, which holds one name or a list of them."""
    return (value,) if isinstance(value, str) else tuple(value)


def _as_hugectr_numbers(value: Any) -> Any:
    """Rounds every float in a JSON value to float32, which is how HugeCTR holds and writes them."""
    if isinstance(value, dict):
        return {key: _as_hugectr_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_hugectr_numbers(item) for item in value]
    if isinstance(value, bool | str):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(np.float32(value))


def _data_to_json(data: DataLayer) -> dict[str, Any]:
    return {
        "type": "Data",
        "label": {"top": _one_or_many([*data.labels]), "label_dim": _one_or_many([*data.labels.values()])},
        "dense": {"top": data.dense, "dense_dim": data.dense_width},
        "sparse": [
            {
                "type": "DistributedSlot",
                "top": source.name,
                "slot_num": len(source.max_keys),
                "nnz_per_slot": source.max_keys,
                "is_fixed_length": False,
            }
            for source in data.sparse
        ],
    }


def data_from_json(entry: dict[str, Any]) -> DataLayer:
    """Builds the data layer from the first entry of a graph's JSON."""
    sparse = tuple(
        SparseInput.of(source["top"], source["nnz_per_slot"], source["slot_num"])
        for source in entry["sparse"]
    )
    widths = np.atleast_1d(entry["label"]["label_dim"]).tolist()
    labels = dict(sorted(zip(_names(entry["label"]["top"]), widths, strict=True)))
    return DataLayer(labels, entry["dense"]["top"], entry["dense"]["dense_dim"], sparse)


def node_to_json(node: Node[Layer]) -> dict[str, Any]:
    names = {"bottom": _one_or_many(node.bottoms), "top": _one_or_many(node.tops)}
    # HugeCTR has neither of these entries, and ignores them.
    names |= {key: name for key, name in [("weights_of", node.weights_of), ("output", node.output)] if name}
    return {"type": node.layer.type, **names, **node.layer.to_json()}


def node_from_json(entry: dict[str, Any]) -> Node[Layer]:
    """Builds a node from one layer's entry in a graph's JSON."""
    if entry["type"] not in LAYER_TYPES:
        raise GraphError(f"the layer type {entry['type']} is not supported.")
    layer = LAYER_TYPES[entry["type"]].from_json(entry)
    bottoms, tops = _names(entry["bottom"]), _names(entry["top"])
    return Node(layer, bottoms, tops, entry.get("weights_of"), entry.get("output"))
