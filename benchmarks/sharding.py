"""Each rank's memory for a Distributed table, against the count of ranks.

python -m benchmarks.sharding
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.dataset import DATASET_FORMAT
from ctrforge.data.schema import Schema, Slot
from ctrforge.data.writer import write_dataset
from ctrforge.graph import Inputs, Tensor, embedding, flatten, linear
from ctrforge.io.staging import replacing

KEYS, FEW_KEYS, BATCH = 1 << 20, 1 << 12, 4096
# The allocator's slack, the index and a piece in transit don't divide exactly.
TOLERANCE = 1.25


def wide_table(x: Inputs) -> Tensor:
    return linear(flatten(embedding(x.sparse, 256, shard_by="key")), 1)


def write_rows(folder: Path, keys: int) -> None:
    random = np.random.default_rng(0)
    rows = pa.table({"id": random.permutation(KEYS) % keys, "label": random.integers(2, size=KEYS)})
    with replacing(folder, DATASET_FORMAT) as staging:
        staging.commit(write_dataset(staging, [rows], Schema(("label",), (), ((Slot("id", KEYS),),)), None))


def peak_mebibytes(data: Path, ranks: int) -> list[float]:
    """Of each rank, over a run that trains an epoch, takes a checkpoint, saves, reloads and evaluates."""
    with tempfile.TemporaryDirectory() as output:
        flags = ["-t", data, "-v", data, "--model", f"{__file__}:wide_table", "--model_dir", output, "-r", 0]
        flags += ["--num_epochs", 1, "--batch_size", BATCH, "-s", KEYS // BATCH, "--max_eval_batches", 4]
        flags += ["--eval_batches", 4, "--device", "cpu", "--gpus", json.dumps([list(range(ranks))])]
        command = [sys.executable, "-m", "ctrforge", "train", *map(str, flags)]
        peaks: dict[int, float] = {}
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as leader:
            while leader.poll() is None:
                children = _read(f"{leader.pid}/task/{leader.pid}/children").split()
                for process in [leader.pid, *map(int, children)]:
                    if high_water := _read(f"{process}/status").partition("VmHWM:")[2]:
                        peaks[process] = int(high_water.split()[0]) / 1024
                time.sleep(0.05)
    if leader.returncode:
        raise subprocess.CalledProcessError(leader.returncode, command)
    return list(peaks.values())


def _read(name: str) -> str:
    try:
        return Path("/proc", name).read_text()
    except OSError:  # the process has ended
        return ""


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        many, few = Path(name, "many"), Path(name, "few")
        write_rows(many, KEYS)
        write_rows(few, FEW_KEYS)
        peak_mebibytes(few, 1)  # compiles the kernels
        print(f"peak memory of the fullest rank with {KEYS:,} keys, less that with {FEW_KEYS:,}")
        growth = {}
        for ranks in (1, 2, 4):
            growth[ranks] = max(peak_mebibytes(many, ranks)) - max(peak_mebibytes(few, ranks))
            print(
                f"{ranks} ranks: {growth[ranks]:5.0f} MiB, {growth[ranks] / growth[1]:.2f} of one process's"
            )
    met = all(size * ranks <= TOLERANCE * growth[1] for ranks, size in growth.items())
    print(f"target (1/N, within {TOLERANCE} times): {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
