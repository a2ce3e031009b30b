"""Peak memory in scoring: at ten times the rows, and with tables larger than the memory allowed.

python -m benchmarks.scoring_memory [--rows N] [--table_gb X]

It needs Linux, and room on the disk for twice the tables.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq

from benchmarks.memory import measure, measure_process
from ctrforge.data.schema import Schema
from ctrforge.io.folder import checksum
from ctrforge.io.manifest_checksum import with_checksum
from ctrforge.metrics.spool import Spool
from inference.evaluation.measuring import ScoredRows

EXAMPLE = Path(__file__).parents[1] / "examples/score_onnx.py"
# Counts what a process allocates, and not the files that it maps, whose pages the system may drop.
# It would also count the gibibyte that Arrow's allocator reserves and leaves untouched.
LIMITED = """import os, resource, sys
os.environ["MIMALLOC_ARENA_RESERVE"] = "64MiB"
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv.pop(1)),) * 2)
from ctrforge.cli import main
sys.exit(main())"""


def at_scale(folder: Path, model: Path, rows: int) -> bool:
    log, tenfold = folder / "log.tsv", folder / "tenfold.tsv"
    with open(tenfold, "wb") as target:
        for _ in range(10):
            with open(log, "rb") as source:
                shutil.copyfileobj(source, target)
    everything = [
        "--baseline",
        model,
        "--group_by",
        "C3",
        "--slice_by",
        "C9",
        "I2",
        "--report",
        folder / "r.html",
    ]
    runs = {
        "predict": ["predict", "--output", folder / "scores.parquet", "--keep_columns", "C1"],
        "evaluate": ["evaluate"],
        "evaluate, with every option": ["evaluate", *everything],
    }
    is_met = True
    for name, words in runs.items():
        # The first run compiles the kernels.
        _, peak, larger = (measure(*words, "--model_dir", model, "--data", x)[0] for x in (log, log, tenfold))
        per_row = (larger - peak) * 2**20 / (9 * rows)
        print(
            f"{name}, at ten times the rows: {peak:.0f} -> {larger:.0f} MiB ({larger / peak:.2f} times, "
            f"{per_row:.1f} bytes a row)"
        )
        is_met &= larger <= 1.1 * peak if name == "predict" else per_row <= 16
    tenfold.unlink()
    return is_met


def metrics_alone(rows: int) -> bool:
    """At a size where scoring's own buffers would hide them, what the metrics allocate is counted exactly."""

    def peak(rows: int) -> int:
        random, (labels, *scores) = np.random.default_rng(0), [Spool(np.float32, 1) for _ in range(3)]
        users = Spool(np.int32)
        for _ in range(rows // 100_000):
            for spool in scores:
                spool.add(random.random((100_000, 1)))
            labels.add(random.random((100_000, 1)) < 0.25)
            users.add(random.integers(rows // 10, size=100_000))
        scored = ScoredRows(Schema(("label",), (), ()), "rows", labels, scores)
        tracemalloc.start()
        scored.add_group_auc(scored.overall(with_curves=True), SimpleNamespace(spool=users))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(100_000)  # compiles
    per_row = (peak(10 * rows) - peak(rows)) / (9 * rows)
    print(f"the metrics alone, with a baseline and groups, at {10 * rows:,} rows: {per_row:.1f} bytes a row")
    return per_row <= 16


def enlarge(model: Path, size: float) -> int:
    """Puts rows that no id reaches before the trained ones. Returns the tables' bytes."""
    manifest = json.loads((model / "manifest.json").read_text())
    (table,) = model.glob("*_sparse_0.model")
    width = (table / "emb_vector").stat().st_size * 2 // (table / "key").stat().st_size
    pieces, piece = int(size / (4 * width + 16) / 2**20), np.arange(2**20)
    filler = {
        "key": lambda number: 10**12 + 7 * (number * 2**20 + piece),
        "slot_id": lambda number: 0 * piece,
        "emb_vector": lambda number: np.ones((2**20, width), np.float32),
    }
    for name, make in filler.items():
        trained = (table / name).read_bytes()
        with open(table / name, "wb") as file:
            file.writelines(make(number).tobytes() for number in range(pieces))
            file.write(trained)
        entry = {"bytes": (table / name).stat().st_size, "sha256": checksum(table / name)}
        manifest["files"][f"{table.name}/{name}"] = entry
    (model / "manifest.json").write_text(json.dumps(with_checksum(manifest)))
    return sum(file.stat().st_size for file in table.iterdir())


def beyond_memory(folder: Path, model: Path, size: float) -> bool:
    rows, scores = folder / "few.tsv", folder / "scores.parquet"
    measure("generate", "--rows", 20_000, "--seed", 2, "--output", rows)
    predict = ["predict", "--model_dir", model, "--data", rows, "--output", scores]
    measure(*predict)
    expected, size = pq.read_table(scores), enlarge(model, size)
    measure_process([sys.executable, "-c", LIMITED, size // 3, *predict])
    is_same = pq.read_table(scores) == expected
    print(f"tables of {size / 1e9:.1f} GB, with a third of that to allocate: the same scores: {is_same}")

    measure("export", "--model_dir", model, "--output", folder / "large.onnx")
    shutil.rmtree(model)
    printed = subprocess.check_output([sys.executable, EXAMPLE, folder / "large.onnx", rows], text=True)
    difference = np.abs(np.array(printed.split()[1:], float) - expected["score"].to_numpy()).max()
    external = sum(file.stat().st_size for file in folder.glob("large.assets/weights.bin"))
    print(f"as ONNX with {external / 1e9:.1f} GB of external data: scores differ by {difference:.1e} at most")
    return is_same and difference <= 1e-5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--table_gb", type=float, default=4.0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log, data, model = folder / "log.tsv", folder / "train", folder / "model"
        measure("generate", "--rows", arguments.rows, "--output", log)
        measure("preprocess", "--preset", "criteo", "--train", log, "--output", folder)
        measure("train", "-t", data, "-v", data, "-i", 50, "-r", 0, "--hidden", 32, "--model_dir", model)
        results = (
            at_scale(folder, model, arguments.rows),
            beyond_memory(folder, model, arguments.table_gb * 1e9),
        )
    return 0 if metrics_alone(1_000_000) and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
