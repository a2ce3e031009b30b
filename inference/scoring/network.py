"""A model's network for small batches, on the calling thread and without PyTorch.

Layers that only move values are worked out when the network is built. The other layers' inputs are then
either earlier outputs as they are, or copies of some runs of their columns.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ctrforge.data.schema import Schema
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers import attention, dense, elementwise, losses
from ctrforge.graph.layers.base import Layer, Shape
from ctrforge.store.key_index import WHOLE_BAG, StoredVectors
from ctrforge.store.weights import Weights
from inference.scoring import kernels
from inference.scoring.attention import in_heads
from inference.scoring.layers import Forward, forward_of
from inference.scoring.routing import only_routes, route
from inference.scoring.subgraph import SCORE, Subgraph, check_scores_rows_alone
from preprocess.compiled.workflow import Features

# A place is the number of a computed tensor, times this, plus a position within one example of that tensor.
_PLACES = 1 << 32
_CACHED_VALUES = 1 << 18
_MIN_BATCH_SIZE = 16


class Network:
    """Scores features. It keeps no state between calls, so any number of threads may use it at once.

    `schema` names the model's inputs, and `given` the columns of the features that it will get. Only the
    layers that `outputs` need are run, on at most `batch_size` rows at a time.
    """

    def __init__(
        self,
        graph: Graph,
        schema: Schema,
        weights: Weights,
        tables: Sequence[StoredVectors],
        given: Schema,
        outputs: Sequence[str] = (SCORE,),
        batch_size: int = 2048,
    ) -> None:
        check_scores_rows_alone(graph)
        self.subgraph = part = Subgraph.of(graph, schema, outputs)
        columns = {slot.name: position for position, slot in enumerate(given.slots)}
        self._counted = [columns[name] for name in schema.lengths]
        # The shapes of the computed tensors: the dense features, the tables' outputs, and each step's output.
        self._shapes: list[Shape] = []
        self._steps: list[tuple[Forward, list[int]]] = []
        self._copies: dict[tuple[bytes, Shape], int] = {}
        # For each tensor of the graph, the place of each value of one example.
        dense_places = self._new((1, len(given.dense) + len(schema.lengths)))
        order = [*map(given.dense.index, schema.dense), *range(len(given.dense), dense_places.shape[1])]
        places = {graph.data.dense: dense_places[:, order]}
        self._lookups = []
        for table, node, slots, offsets in zip(
            tables, graph.tables, schema.sparse, schema.offsets, strict=True
        ):
            if part.reads(node.name):
                positions = [WHOLE_BAG if slot.position is None else slot.position for slot in slots]
                described = np.array([[columns[slot.name] for slot in slots], offsets, positions])
                self._lookups.append((table, described, node.layer.combiner == "mean"))
                places[node.name] = self._new(graph.shapes[node.name])
        self._add_layers(graph, part.arrays(weights), places)
        results = [places[tensor] for tensors in part.results.values() for tensor in tensors]
        self._output = self._tensor_at(np.concatenate(results, axis=1))
        self._releases = _last_uses(self._steps, self._output)
        # The number of rows whose tensors still fit the processor's cache.
        cached_rows = max(_CACHED_VALUES // max(map(math.prod, self._shapes)), _MIN_BATCH_SIZE)
        self._batch_size = min(cached_rows, batch_size)
        # The kernels skip products with zero, which could hide a weight that is not a number.
        self._is_finite = bool(np.isfinite(weights.dense).all())

    def score(self, features: Features, has_context: bool = False) -> np.ndarray:
        """The outputs side by side, as `[rows, values]`.

        With `has_context`, what all rows share is multiplied once.
        """
        size = self._batch_size
        if len(features.dense) <= size:
            values = self._score_batch(features, has_context)
        else:
            parts = (slice(start, start + size) for start in range(0, len(features.dense), size))
            batches = (Features(features.dense[part], features.bags[part], features.ids) for part in parts)
            values = np.concatenate([self._score_batch(batch, has_context) for batch in batches])
        return values if self._is_finite else np.full_like(values, np.nan)

    def _score_batch(self, features: Features, has_context: bool) -> np.ndarray:
        tensors: list = [features.dense]
        if self._counted:
            bags = features.bags[:, self._counted]
            # The kernels read row by row, but numpy would lay several counts out column by column.
            joined = np.concatenate([features.dense, bags[..., 1] - bags[..., 0]], axis=1)
            tensors[0] = np.ascontiguousarray(joined, np.float32)
        for table, slots, is_mean in self._lookups:
            tensors.append(table.pooled(features.bags, features.ids, slots, is_mean))
        with np.errstate(all="ignore"):
            for (forward, inputs), released in zip(self._steps, self._releases, strict=True):
                tensors.append(forward(has_context, *[tensors[number] for number in inputs]))
                for number in released:
                    tensors[number] = None
        return tensors[self._output]

    def _add_layers(
        self, graph: Graph, weights: dict[str, list[np.ndarray]], places: dict[str, np.ndarray]
    ) -> None:
        fused = _followed_only_by_relu(graph)
        # Each WeightMultiply so far: its name, the places of its inputs, and its vectors.
        scaled: list[tuple[str, np.ndarray, np.ndarray]] = []
        for node in self.subgraph.nodes:
            layer, arrays = node.layer, weights[node.name]
            is_loss = isinstance(layer, losses.Loss)
            inputs = [places[name] for name in (node.bottoms[:1] if is_loss else node.bottoms)]
            if only_routes(layer):
                places.update(zip(node.tops, route(layer, inputs), strict=True))
            elif node.bottoms[0] in fused:
                places[node.name] = inputs[0]
            else:
                if isinstance(layer, dense.WeightMultiply) and len(inputs[0]) == 1:
                    scaled.append((node.name, inputs[0][0], arrays[0]))
                if isinstance(layer, dense.InnerProduct) and inputs[0].shape[:-1] == (1,):
                    for name, sources, vectors in scaled:
                        inputs[0], arrays[0] = _folded(
                            inputs[0][0], arrays[0], places[name][0, 0], sources, vectors
                        )
                forward = forward_of(layer, graph.input_shapes(node), arrays, node.name in fused)
                self._steps.append((forward, list(map(self._tensor_at, inputs))))
                places[node.name] = self._new(graph.shapes[node.bottoms[1] if is_loss else node.name])
                if isinstance(layer, attention.MultiHeadAttention) and node.tops[1:]:
                    places[node.tops[1]] = in_heads(inputs[2], layer.num_attention_heads)

    def _new(self, shape: Shape) -> np.ndarray:
        """Records a further computed tensor, and returns the places of its values."""
        self._shapes.append(shape)
        return (len(self._shapes) - 1) * _PLACES + np.arange(math.prod(shape)).reshape(shape)

    def _tensor_at(self, places: np.ndarray) -> int:
        """The number of a tensor that has the values at these places. A step that makes it may be added."""
        flat = places.reshape(-1)
        first = int(flat[0] // _PLACES)
        is_whole = np.array_equal(flat, first * _PLACES + np.arange(math.prod(self._shapes[first])))
        if is_whole and places.shape == self._shapes[first]:
            return first
        key = flat.tobytes(), places.shape
        if key not in self._copies:
            shape = (-1, *places.shape[1:])
            if is_whole:
                self._steps.append((lambda _, x: x.reshape(shape), [first]))
            else:
                sources = np.unique(flat // _PLACES).tolist()
                widths = [math.prod(self._shapes[source]) for source in sources]
                self._steps.append((_copier(flat, sources, widths, shape), sources))
            self._copies[key] = len(self._shapes)
            self._new(places.shape)
        return self._copies[key]


def _copier(places: np.ndarray, sources: list[int], widths: list[int], shape: tuple[int, ...]) -> Forward:
    """The step that gathers the values at `places`. `widths` has each source's values for one example."""
    starts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
    runs = np.stack([places[starts] % _PLACES, starts, np.diff(starts, append=len(places))], axis=1)
    parts = [
        (runs[places[starts] // _PLACES == source], width)
        for source, width in zip(sources, widths, strict=True)
    ]

    def forward(_: bool, *inputs: np.ndarray) -> np.ndarray:
        out = np.empty((inputs[0].size // widths[0], len(places)), np.float32)
        for x, (own_runs, width) in zip(inputs, parts, strict=True):
            kernels.copy_runs(x.reshape(-1, width), own_runs, out)
        return out.reshape(shape)

    return forward


def _folded(
    places: np.ndarray, w: np.ndarray, first: int, sources: np.ndarray, vectors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A linear layer's input places and matrix, after it takes over a WeightMultiply whose output is `first`.

    The layer then reads each of the `sources` once, in place of the whole vector that is a multiple of it.
    """
    is_scaled = (places >= first) & (places < first + vectors.size)
    positions = places[is_scaled] - first
    used, rows = np.unique(positions // vectors.shape[1], return_inverse=True)
    if len(used) == len(positions):
        return places[None], w
    sums = np.zeros((len(used), w.shape[1]))
    np.add.at(sums, rows, vectors.reshape(-1, 1)[positions].astype(np.float64) * w[is_scaled])
    return np.r_[places[~is_scaled], sources[used]][None], np.concatenate(
        [w[~is_scaled], sums.astype(np.float32)]
    )


def _followed_only_by_relu(graph: Graph) -> set[str]:
    """The InnerProduct layers whose only reader is a ReLU, which their kernel can apply."""
    readers = Counter(name for node in graph.nodes for name in node.bottoms)

    def of_type(kind: type[Layer]) -> list[Node[Layer]]:
        return [node for node in graph.nodes if isinstance(node.layer, kind)]

    activated = {node.bottoms[0] for node in of_type(elementwise.ReLU)}
    return {
        node.name
        for node in of_type(dense.InnerProduct)
        if node.name in activated and readers[node.name] == 1
    }


def _last_uses(steps: Sequence[tuple[Forward, list[int]]], output: int) -> list[list[int]]:
    """For each step, the tensors that no later one reads. Freeing them keeps the work in the cache."""
    last = {number: position for position, (_, inputs) in enumerate(steps) for number in inputs}
    return [
        [n for n, used in last.items() if used == position and n != output] for position in range(len(steps))
    ]
