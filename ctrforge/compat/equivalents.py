"""Replaces the layers that HugeCTR has only for speed by plain layers that compute the same."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctrforge.compat.errors import ScriptError, unsupported
from ctrforge.graph.graph import Node
from ctrforge.graph.layers.base import LAYER_TYPES, Layer
from ctrforge.graph.layers.dense import InnerProduct
from ctrforge.graph.layers.elementwise import ReLU
from ctrforge.graph.layers.embedding import Embedding

HYBRID = "HybridSparseEmbedding"
# The embeddings that hold one row for each id of each slot. A Localized table with slot sizes does the same.
ARRAY_EMBEDDINGS = ("LocalizedSlotSparseEmbeddingOneHot", HYBRID)
_WITH_SCRATCH_BOTTOMS = ("FusedInnerProduct", "MLP")
_WITH_SCRATCH_TOPS = (*_WITH_SCRATCH_BOTTOMS, "Interaction")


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
    layer = _layer_class(kind).from_arguments(arguments)
    return _nodes(kind, layer, arguments["bottom_names"], arguments["top_names"], arguments["act_type"])


def json_nodes(entry: Mapping[str, Any]) -> list[Node[Layer]]:
    """The nodes for a dense layer's entry in a graph's JSON."""
    bottoms, tops = ([entry[key]] if isinstance(entry[key], str) else entry[key] for key in ("bottom", "top"))
    layer = _layer_class(entry["type"]).from_json(entry)
    return _nodes(entry["type"], layer, bottoms, tops, entry.get("activation", "Relu"))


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
        for node in _nodes("FusedInnerProduct", InnerProduct(width), [bottom], [top], activation)
    ]


def _layer_class(kind: str) -> type[Layer]:
    name = {"FusedInnerProduct": "InnerProduct", "ReLUHalf": "ReLU"}.get(kind, kind)
    if name not in LAYER_TYPES or kind in ("GRU", "Select", "Gather"):
        raise unsupported(f"Layer_t.{kind}")
    return LAYER_TYPES[name]


def _nodes(
    kind: str, layer: Layer, bottoms: Sequence[str], tops: Sequence[str], activation: str
) -> list[Node[Layer]]:
    """A layer's nodes, without the scratch tensors that HugeCTR's fused layers pass to each other."""
    bottoms = tuple(bottoms[:1] if kind in _WITH_SCRATCH_BOTTOMS else bottoms)
    tops = tuple(tops[:1] if kind in _WITH_SCRATCH_TOPS else tops)
    if kind != "FusedInnerProduct" or activation != "Relu":
        return [Node(layer, bottoms, tops)]
    linear = tuple(f"{top}_linear" for top in tops)
    return [Node(layer, bottoms, linear), Node(ReLU(), linear, tops)]
