"""The training steps of DIN and BST, read from Parquet, beside the same models in plain PyTorch.

python -m benchmarks.sequences [--rounds N] [--lengths N...] [--cpu_time]

The data has MovieLens-1M's numbers of users and films. The peers have a fused Adam, and their batches in
memory.
"""

import argparse
import contextlib
import inspect
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.nn import functional

from benchmarks.onednn import on_onednn
from benchmarks.timing import Contender, interleave, keep_freed_memory, spread, verdict
from benchmarks.workload import PAIR_SLOTS
from ctrforge import models
from ctrforge.data.batch import offsets_of
from ctrforge.data.dataset import DATASET_FORMAT, Dataset
from ctrforge.data.generator import power_law_ranks
from ctrforge.data.reader import WINDOW_ROWS
from ctrforge.data.schema import Schema, Slot
from ctrforge.data.writer import write_dataset
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.interface import TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.io.staging import replacing
from ctrforge.log import log
from ctrforge.optimizer import Optimizer

BATCH = 1024
# A round is one window of the reader, so that every round includes as much of the reader's work.
ROUND_STEPS = WINDOW_ROWS // BATCH
USERS, ITEMS = PAIR_SLOTS
OURS = "ctrforge"


def _mlp(*widths: int) -> nn.Sequential:
    """Linear layers with a ReLU between each two."""
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Head(nn.Module):
    """The final MLP, whose logit also gets the similarity of the item and its history."""

    def __init__(self, width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.deep = _mlp(width, *hidden)
        self.last = nn.Linear(hidden[-1] + 1, 1)

    def forward(self, features: list[torch.Tensor], match: torch.Tensor) -> torch.Tensor:
        deep, similarity = self.deep(torch.cat(features, dim=1)).relu(), match.sum(1, keepdim=True)
        return self.last(torch.cat([deep, similarity], dim=1)) + similarity


class DIN(nn.Module):
    def __init__(self, length: int, dim: int, attention_hidden: Sequence[int], hidden: Sequence[int]) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, dim), nn.Embedding(ITEMS + 1, dim, padding_idx=ITEMS)
        self.attention = _mlp(3 * dim, *attention_hidden, 1)
        self.head = Head(4 * dim, hidden)

    def forward(self, user: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        item, past = self.items(items[:, 0]), self.items(items[:, 1:])
        repeated = item[:, None].expand_as(past)
        weights = self.attention(torch.cat([repeated, past, repeated * past], dim=2)).sigmoid()
        pooled = (weights * past).sum(1)  # padding has vectors of zeros
        match = pooled * item
        return self.head([self.users(user), item, pooled, match], match)


class Block(nn.Module):
    """A transformer block. Like ours, it has no projection after the attention."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.projections = nn.Linear(dim, 3 * dim)
        self.feed_forward = _mlp(dim, 2 * dim, dim)
        self.first_norm, self.second_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, x: torch.Tensor, is_item: torch.Tensor) -> torch.Tensor:
        query, key, value = self.projections(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_item[:, None, None])
        x = self.first_norm(x + attended.transpose(1, 2).flatten(2))
        return self.second_norm(x + self.feed_forward(x))


class BST(nn.Module):
    def __init__(self, length: int, dim: int, heads: int, blocks: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, dim), nn.Embedding(ITEMS + 1, dim, padding_idx=ITEMS)
        self.positions = nn.Parameter(torch.randn(length + 1, dim) * 0.05)
        self.blocks = nn.ModuleList(Block(dim, heads) for _ in range(blocks))
        self.head = Head(5 * dim, hidden)

    def forward(self, user: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        is_item, vectors = items != ITEMS, self.items(items)
        x = vectors + self.positions
        for block in self.blocks:
            x = block(x, is_item)
        item, past = vectors[:, 0], vectors[:, 1:]
        pooled = (x[:, 1:] * past).sum(1)  # padding has vectors of zeros
        return self.head([self.users(user), item, x[:, 0], pooled, pooled * item], past.sum(1) * item)


# Each of our models, with its peer and the factor by which it should be faster.
MODELS = {"DIN": (models.din, DIN, 2.0), "BST": (models.bst, BST, 1.3)}


def make_data(folder: Path, length: int) -> tuple[Dataset, list[tuple[torch.Tensor, ...]]]:
    """Writes random rows, of which a quarter have a shorter history. Returns the peers' batches too."""
    random, rows = np.random.default_rng(0), 2 * WINDOW_ROWS
    users, labels = random.integers(USERS, size=rows), random.integers(2, size=rows).astype(np.float32)
    items = power_law_ranks(random, ITEMS, rows * (length + 1)).reshape(rows, -1).astype(np.int64)
    lengths = np.minimum(random.integers(4 * length, size=rows), length)
    is_past = np.arange(length) < lengths[:, None]
    history = pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), items[:, 1:][is_past])
    table = pa.table({"user": users, "item": items[:, 0].copy(), "history": history, "label": labels})
    slots = Slot("user", USERS), Slot("item", ITEMS), Slot("history", ITEMS, True, length, ids_of="item")
    with replacing(folder, DATASET_FORMAT) as staging:
        staging.commit(write_dataset(staging, [table], Schema(("label",), (), (slots,)), None))
    items[:, 1:][~is_past] = ITEMS
    columns = (torch.from_numpy(values).split(BATCH) for values in (labels[:, None], users, items))
    return Dataset.open(folder), list(zip(*columns, strict=True))[:ROUND_STEPS]


def plain_trainer(model: nn.Module, batches: Sequence[tuple[torch.Tensor, ...]]) -> Contender:
    with torch.no_grad():
        model.users.weight.uniform_(-0.05, 0.05)
        model.items.weight[:ITEMS].uniform_(-0.05, 0.05)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    stream = itertools.cycle(batches)

    def run(steps: int) -> None:
        for labels, *features in itertools.islice(stream, steps):
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(model(*features), labels).backward()
            optimizer.step()

    return run


def race(
    name: str,
    length: int,
    data: Dataset,
    batches: Sequence[tuple[torch.Tensor, ...]],
    rounds: int,
    clock: Callable[[], float],
) -> bool:
    function, peer_type, target = MODELS[name]
    defaults = inspect.signature(function).parameters
    peer = peer_type(
        length, *(defaults[size].default for size in list(inspect.signature(peer_type).parameters)[1:])
    )
    declared = declare(function, data.schema())
    weights = sum(map(torch.numel, peer.parameters())) - peer.users.weight.numel() - peer.items.weight.numel()
    if isinstance(peer, BST):  # our positions are a linear layer's bias, and its weights are unused
        weights += peer.positions.numel()
    if weights != declared.graph.dense_parameter_count:
        sys.exit(f"the peer of {name} no longer has the sizes of the built-in model")

    engine = choose_engine(EngineSettings(engine="embedded", device="cpu"))
    learner = engine.start(declared.graph, declared.schema, TrainConfig(data, data, BATCH, Optimizer()))
    plain = plain_trainer(peer, batches)
    with contextlib.closing(learner):
        contenders = {
            OURS: learner.train,
            "plain PyTorch, MKL": plain,
            "plain PyTorch, oneDNN": on_onednn(plain),
        }
        times = interleave(contenders, rounds, ROUND_STEPS, clock=clock)
    print(f"\n{f'{name}, {length} past items':28}{'ms':>8}  against ours")
    for contender, own in times.items():
        print(f"  {contender:26}{1e3 * statistics.median(own):8.1f}  {spread(own, times[OURS])[1]}")
    least = min(spread(own, times[OURS])[0] for contender, own in times.items() if contender != OURS)
    return verdict(f"{target:g} times the faster peer's speed", least >= target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lengths", type=int, nargs="+", default=[20], help="the most items in a history")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--cpu_time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    given = parser.parse_args()
    log.setLevel("WARNING")
    keep_freed_memory()
    clock = time.process_time if given.cpu_time else time.perf_counter
    print(f"batch {BATCH}, {torch.get_num_threads()} threads; the median and range of {given.rounds} rounds")
    met = []
    with tempfile.TemporaryDirectory() as folder:
        for length in given.lengths:
            data, batches = make_data(Path(folder) / str(length), length)
            met += [race(name, length, data, batches, given.rounds, clock) for name in given.only]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
