"""Models as people write them in PyTorch, at the sizes of ours."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Sequence

import torch
from torch import nn

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.device_prefetch import prefetch_to_device
from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.precision import Precision
from ctrforge.engines.embedded.reference.backend import DeviceBatch
from ctrforge.engines.interface import PrecisionName
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.dense import InnerProduct

# Below it, a fused Adam over the whole table is faster than SparseAdam.
_MOST_KEYS_UPDATED_WHOLE = 50_000


def _mlp(widths: Sequence[int], dropout: float = 0.0) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in itertools.pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])]
    return nn.Sequential(*layers)


class DeepFM(nn.Module):
    def __init__(self, keys: int, slots: int, dense: int, dim: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.table = nn.Embedding(keys, dim, sparse=True)
        self.dense_fields = nn.Parameter(torch.randn(dense, dim) * 0.05)
        self.deep = nn.Sequential(
            _mlp([(slots + dense) * (dim - 1), *widths[:-1]], 0.5), nn.Linear(widths[-2], 1)
        )

    def forward(self, dense: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        rows = torch.cat([self.table(keys), dense[:, :, None] * self.dense_fields], dim=1)
        fields, first_order = rows[:, :, :-1], rows[:, :, -1].sum(1, keepdim=True)
        second_order = 0.5 * (fields.sum(1).square() - fields.square().sum(1)).sum(1, keepdim=True)
        return self.deep(fields.flatten(1)) + first_order + second_order


class DLRM(nn.Module):
    def __init__(self, keys: int, slots: int, dense: int, dim: int, widths: Sequence[int]) -> None:
        super().__init__()
        bottom = widths.index(dim) + 1
        self.table = nn.Embedding(keys, dim, sparse=True)
        self.bottom = _mlp([dense, *widths[:bottom]])
        self.pairs = nn.Buffer(torch.tril_indices(slots + 1, slots + 1, -1))
        self.top = nn.Sequential(
            _mlp([dim + self.pairs.shape[1], *widths[bottom:-1]]), nn.Linear(widths[-2], 1)
        )

    def forward(self, dense: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom[:, None], self.table(keys)], dim=1)
        products = (vectors @ vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([bottom, products], dim=1))


class DCN(nn.Module):
    def __init__(self, keys: int, slots: int, dense: int, dim: int, widths: Sequence[int]) -> None:
        super().__init__()
        width = slots * dim + dense
        self.table = nn.Embedding(keys, dim, sparse=True)
        self.weights = nn.Parameter(torch.randn(6, width) / width**0.5)
        self.biases = nn.Parameter(torch.zeros(6, width))
        self.deep = _mlp([width, *widths[:-1]], 0.5)
        self.last = nn.Linear(widths[-2] + width, 1)

    def forward(self, dense: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        crossed = features = torch.cat([self.table(keys).flatten(1), dense], dim=1)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            crossed = torch.addcmul(crossed + bias, features, (crossed @ weight)[:, None])
        return self.last(torch.cat([self.deep(features), crossed], dim=1))


class NeuMF(nn.Module):
    """With one table for all four embeddings, which is faster than the usual four."""

    def __init__(self, keys: int, slots: int, dense: int, dim: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.table = nn.Embedding(keys, dim, sparse=True)
        self.parts = [dim - widths[0], widths[0]]
        self.deep = _mlp([2 * widths[0], *widths[:-1]])
        self.last = nn.Linear(self.parts[0] + widths[-2], 1)

    def forward(self, dense: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        factors, vectors = self.table(keys).split(self.parts, dim=2)
        user, item = factors.unbind(1)
        return self.last(torch.cat([user * item, self.deep(vectors.flatten(1))], dim=1))


def plain_trainer(
    kind: type[nn.Module],
    graph: Graph,
    keys: int,
    adam: bool,
    batches: Sequence[Batch] | Generator[Batch, None, None],
    device: torch.device,
    table: nn.Module | None = None,
    compiles: bool = False,
    precision: PrecisionName = "fp32",
) -> Callable[[int], None]:
    """Returns a function that trains a plain model for some steps. A `table` of another kind updates itself.

    A list of batches is put on the device beforehand, which favours the model. The batches of a generator are
    copied ahead of their steps, as the engine's are.
    """
    widths = [node.layer.num_output for node in graph.nodes if isinstance(node.layer, InnerProduct)]
    slots, dim = graph.shapes[graph.tables[0].name][1:]
    with device:
        model = kind(1 if table else keys, slots, graph.data.dense_width, dim, widths)
    nn.init.uniform_(model.table.weight, -0.05, 0.05)
    own = [] if table else [model.table.weight]
    dense_weights = [weight for weight in model.parameters() if weight is not model.table.weight]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.SGD([*dense_weights, *own], 0.001)]
    if adam and keys <= _MOST_KEYS_UPDATED_WHOLE:
        model.table.sparse = False
        optimizers = [torch.optim.Adam([*dense_weights, *own], fused=True)]
    elif adam:
        optimizers = [
            torch.optim.Adam(dense_weights, fused=True),
            *([torch.optim.SparseAdam(own)] if own else []),
        ]
    model.table = table or model.table
    if compiles:
        model.table.forward = torch.compiler.disable(model.table.forward)  # it can't compile sparse gradients
        model.compile()

    def stage(batch: Batch) -> DeviceBatch:
        arrays = batch.labels, batch.dense, batch.sparse[0].values.reshape(-1, slots)
        labels, dense, keys = (to_device(array, device) for array in arrays)
        return DeviceBatch(labels, dense, [(keys,)])

    is_read = isinstance(batches, Generator)
    stream = (
        prefetch_to_device(batches, stage, device) if is_read else itertools.cycle(list(map(stage, batches)))
    )
    number_format = Precision(precision, None, device)

    def run(steps: int) -> None:
        with number_format.matmul_precision():
            for batch in itertools.islice(stream, steps):
                model.zero_grad()
                with number_format.autocast() if number_format.is_mixed else contextlib.nullcontext():
                    logits = model(batch.dense, *batch.sparse[0])
                nn.functional.binary_cross_entropy_with_logits(logits.float(), batch.labels).backward()
                for optimizer in optimizers:
                    optimizer.step()

    return run
