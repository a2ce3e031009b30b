"""A graph in the form of HugeCTR's `graph_to_json`."""

import json
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ctrforge.errors import GraphError
from ctrforge.graph.graph import DataLayer, Graph, Node, SparseInput
from ctrforge.graph.layers import LAYER_TYPES, Layer
from ctrforge.graph.sizing import TableSize
from ctrforge.optimizer import Optimizer


def graph_to_json(graph: Graph, optimizer: Optimizer, sizes: Sequence[TableSize]) -> str:
    tables = [_node_to_json(table) for table in graph.tables]
    for entry, size in zip(tables, sizes, strict=True):
        entry["optimizer"] = optimizer.to_json()
        entry["sparse_embedding_hparam"].update(
            workspace_size_per_gpu_in_mb=size.workspace_mb, max_vocabulary_size_global=size.capacity
        )
    layers = [_data_to_json(graph.data), *tables, *map(_node_to_json, graph.nodes)]
    return json.dumps(_as_hugectr_numbers({"layers": layers}), indent=2, sort_keys=True)


def graph_from_json(content: dict[str, Any]) -> Graph:
    try:
        data, *entries = content["layers"]
        return Graph(_data_from_json(data), [_node_from_json(entry) for entry in entries])
    except (KeyError, TypeError, ValueError) as error:
        raise GraphError(
            f"this is not a graph that ctrforge reads ({type(error).__name__}: {error})."
        ) from None


def _one_or_many(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else list(values)


def _names(value: str | list[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def _as_hugectr_numbers(value: Any) -> Any:
    """HugeCTR holds its floats as float32, and writes them widened."""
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
        "label": {"top": _one_or_many(data.labels), "label_dim": _one_or_many([1] * len(data.labels))},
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


def _data_from_json(entry: dict[str, Any]) -> DataLayer:
    sparse = tuple(
        SparseInput(
            source["top"], tuple(np.broadcast_to(source["nnz_per_slot"], source["slot_num"]).tolist())
        )
        for source in entry["sparse"]
    )
    return DataLayer(
        _names(entry["label"]["top"]), entry["dense"]["top"], entry["dense"]["dense_dim"], sparse
    )


def _node_to_json(node: Node[Layer]) -> dict[str, Any]:
    names = {"bottom": _one_or_many(node.bottoms), "top": _one_or_many(node.tops)}
    return {"type": node.layer.type, **names, **node.layer.to_json()}


def _node_from_json(entry: dict[str, Any]) -> Node[Layer]:
    if entry["type"] not in LAYER_TYPES:
        raise GraphError(f"ctrforge has no {entry['type']} layer.")
    return Node(LAYER_TYPES[entry["type"]].from_json(entry), _names(entry["bottom"]), _names(entry["top"]))
