"""Replaces the layers that HugeCTR has only for speed by plain layers that compute the same."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ctrforge.compat.errors import ScriptError, unsupported
from ctrforge.graph.graph import Node
from ctrforge.graph.hugectr_json import node_from_json
from ctrforge.graph.layers.base import LAYER_TYPES, Layer
from ctrforge.graph.layers.dense import InnerProduct
from ctrforge.graph.layers.elementwise import ReLU
from ctrforge.graph.layers.embedding import Embedding

HYBRID = "HybridSparseEmbedding"
# The embeddings that hold one row for each id of each slot. A Localized table with slot sizes does the same.
ARRAY_EMBEDDINGS = ("LocalizedSlotSparseEmbeddingOneHot", HYBRID)
_FUSED = "FusedInnerProduct"


def plain_embedding(arguments: Mapping[str, Any]) -> Embedding:
    """The layer for the arguments of a `SparseEmbedding`."""
    kind = arguments["embedding_type"]
    if kind not in ARRAY_EMBEDDINGS:
        return Embedding.from_arguments(arguments)
    if not len(arguments.get("slot_size_array", ())):
        raise ScriptError(f"a {kind} needs the size of each slot. Give it slot_size_array.")
    return Embedding.from_arguments({**arguments, "embedding_type": Embedding.TYPES["slot"]})


def dense_nodes(arguments: Mapping[str, Any]) -> list[Node[Layer]]:
    """The nodes for the arguments of a `DenseLayer`."""
    kind = arguments["layer_type"]
    layer = LAYER_TYPES[_plain_type(kind)].from_arguments(arguments)
    node = Node(layer, tuple(arguments["bottom_names"]), tuple(arguments["top_names"]))
    return _plain_nodes(kind, node, arguments["act_type"])


def json_nodes(entry: Mapping[str, Any]) -> list[Node[Layer]]:
    """The nodes for a dense layer's entry in a graph's JSON."""
    node = node_from_json({**entry, "type": _plain_type(entry["type"])})
    return _plain_nodes(entry["type"], node, entry.get("activation", "Relu"))


def group_nodes(arguments: Mapping[str, Any]) -> list[Node[Layer]]:
    """The nodes for the arguments of a `GroupDenseLayer`, which is a chain of FusedInnerProduct layers."""
    widths, tops = arguments["num_outputs"], arguments["top_name_list"]
    if not widths or len(widths) != len(tops):
        raise ScriptError(
            f"GroupDenseLayer has {len(widths)} widths and {len(tops)} top names. Give one of each per layer."
        )
    bottoms = [*arguments["bottom_name_list"][:1], *tops[:-1]]
    activations = ["Relu"] * (len(widths) - 1) + [arguments["last_act_type"]]
    return [
        node
        for width, bottom, top, activation in zip(widths, bottoms, tops, activations, strict=True)
        for node in _plain_nodes(_FUSED, Node(InnerProduct(width), (bottom,), (top,)), activation)
    ]


def _plain_type(kind: str) -> str:
    name = {_FUSED: "InnerProduct", "ReLUHalf": "ReLU"}.get(kind, kind)
    if name not in LAYER_TYPES:
        raise unsupported(f"Layer_t.{kind}")
    return name


def _plain_nodes(kind: str, node: Node[Layer], activation: str) -> list[Node[Layer]]:
    """A layer's nodes, without the scratch tensors that HugeCTR's fused layers pass to each other."""
    if kind in (_FUSED, "MLP"):
        node = replace(node, bottoms=node.bottoms[:1])
    if kind in (_FUSED, "MLP", "Interaction"):
        node = replace(node, tops=node.tops[:1])
    if kind != _FUSED or activation != "Relu":
        return [node]
    linear = tuple(f"{top}_linear" for top in node.tops)
    return [replace(node, tops=linear), Node(ReLU(), linear, node.tops)]
