"""Times what the training thread does for the keys of a DeepFM step on one of four GPUs. It needs no GPU.

python -m benchmarks.gpu_host

Kernels and exchanges are left out, as a GPU runs them beside the host. The baseline is the sort by which a
batch's keys were once made distinct, which was most of that work.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.timing import BATCH, interleave, spread, verdict
from benchmarks.workload import SMALL_SLOTS, power_law_dataset
from ctrforge.data.reader import Reader
from ctrforge.engines.embedded.building import training_state
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.cuda import embedder, launching
from ctrforge.engines.embedded.cuda.batches import PackedBatch
from ctrforge.engines.embedded.tables.direct import SlotRanges
from ctrforge.engines.interface import TrainConfig
from ctrforge.graph.declare import declare
from ctrforge.models import deepfm

RANKS, TARGET = 4, 0.1


class Exchanges(Communicator):
    """Rank 0 of several, whose exchanges only allocate their results."""

    size = RANKS

    def all_gather(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.new_empty((RANKS * len(rows), *rows.shape[1:]))

    def all_to_all(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(rows)


def main() -> int:
    device = torch.device("cpu")
    with tempfile.TemporaryDirectory() as folder:
        data = power_law_dataset(Path(folder, "clicks"), SMALL_SLOTS, 8 * BATCH)
        declared = declare(deepfm, data.schema())
        graph, schema = declared.graph, declared.schema
        batches = list(Reader(data, schema).once(BATCH))
        training = TrainConfig(data, data, RANKS * BATCH)
    state = training_state(graph, schema, training, device, Exchanges(), SlotRanges.of(schema))
    lookup = embedder.TritonEmbedder(state, state.tables[0], graph.tables[0].layer)
    lookup.step = lookup.ema_decay = step_size = torch.zeros(1)
    staged = [PackedBatch.upload(batch, state.tables, device) for batch in batches]
    static = staged[0].with_room([0])
    pooled = torch.empty((BATCH * len(SMALL_SLOTS), graph.tables[0].layer.width))

    def unrecorded(batch: PackedBatch) -> None:
        static.copy_from(batch)
        lookup.read(static.sparse[0], pooled, training=True)
        lookup.update(pooled, step_size)

    works = {
        "the sort": lambda n: np.unique(batches[n].sparse[0].values, return_index=True, return_inverse=True),
        # On a GPU, the copy too is only a launch.
        "a replayed step": lambda n: static.holds(staged[n]) and static.copy_from(staged[n]),
        "a step without a graph": lambda n: unrecorded(staged[n]),
        "packing, on another thread": lambda n: PackedBatch.upload(batches[n], state.tables, device),
    }
    contenders = {
        name: lambda steps, work=work: [work(n) for n in range(steps)] for name, work in works.items()
    }
    with (
        mock.patch.object(embedder, "launch", _no_launch),
        mock.patch.object(launching, "launch", _no_launch),
    ):
        times = interleave(contenders, 7, 16, len(batches), time.thread_time)
    print(f"{f'{RANKS} ranks, batch {BATCH} on each':30}{'ms a step':>10}  share of the sort")
    for name, own in times.items():
        print(f"  {name:28}{1e3 * statistics.median(own):10.3f}  {spread(own, times['the sort'])[1]}")
    worst = max(
        spread(times[name], times["the sort"])[0] for name in ("a replayed step", "a step without a graph")
    )
    return 0 if verdict(f"{TARGET} of the sort, with a graph and without", worst <= TARGET) else 1


def _no_launch(*arguments: object, **constants: object) -> None:
    pass


if __name__ == "__main__":
    sys.exit(main())
