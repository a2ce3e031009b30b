"""Preprocessing and training on a slow bucket mount, against the same on a local disk.

python -m benchmarks.bucket [--rows N] [--steps N] [--rounds N]

The raw log, the datasets, the model, the checkpoints and both logs all lie on the mount.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import slow_mount
from benchmarks.memory import measure
from benchmarks.timing import spread, verdict


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def preprocessing(mount: Path, local: Path, rows: int) -> bool:
    for home in (local, mount / "bucket"):
        measure("generate", "--rows", rows, "--output", home / "log.tsv")
        before = slow_mount.count(mount, "uploaded")
        flags = ["--preset", "criteo", "--valid_fraction", 0.05, "--train", home / "log.tsv"]
        measure("preprocess", *flags, "--output", home / "data")
    written, output = slow_mount.count(mount, "uploaded") - before, _size(mount / "bucket/data")
    print(f"preprocessing {rows:,} rows wrote {written:,} bytes for {output:,}: {written / output:.3f} times")
    return verdict("at most 1.1 times the output", written <= 1.1 * output)


def _train(home: Path, steps: int, flags: list[object]) -> tuple[float, float]:
    """The seconds from the first step to the last validation, and those of the whole command."""
    job = Path(tempfile.mkdtemp(dir=home))
    folders = ["-t", home / "data/train", "-v", home / "data/valid", "--model_dir", job / "model"]
    folders += ["--checkpoint_dir", job / "checkpoints", "--tensorboard_dir", job / "logs"]
    # A checkpoint every 15 seconds is 40 times the default.
    _, seconds = measure("train", *folders, "--max_iter", steps, "--checkpoint_minutes", 0.25, *flags)
    events = [json.loads(line) for line in (job / "model/events.jsonl").read_text().splitlines()]
    return events[-2]["seconds"] - events[0]["seconds"], seconds


def training(title: str, mount: Path, local: Path, steps: int, rounds: int, flags: list[object]) -> bool:
    _train(local, 2, flags)  # compiles the kernels
    times: dict[Path, list[tuple[float, float]]] = {local: [], mount / "bucket": []}
    for number in range(rounds):
        for home in list(times)[:: -1 if number % 2 else 1]:
            times[home].append(_train(home, steps, flags))
    (local_loop, local_job), (loop, job) = (list(zip(*runs, strict=True)) for runs in times.values())
    ratio, shown = spread(loop, local_loop)
    extra = statistics.median(
        (a - b) - (c - d) for a, b, c, d in zip(job, loop, local_job, local_loop, strict=True)
    )
    print(f"{title}, {steps:,} steps in {statistics.median(local_loop):.0f} s on the local disk")
    print(f"  steps, validations and checkpoints on the mount take {shown} times as long")
    print(
        f"  the whole command takes {spread(job, local_job)[1]} times; starting and ending add {extra:.1f} s"
    )
    return verdict("training within 5% of its speed on a local disk", ratio <= 1.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_500_000)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, slow_mount.mounted(Path(name)) as mount:
        os.environ["CTRFORGE_BUCKET_MOUNT"] = str(mount)
        local = Path(name, "local")
        # The small model's steps are as short as a GPU's, so it reports and reads as often.
        small: list[object] = ["--hidden", 64, "--per_gpu_batch_size", 512]
        met = [
            preprocessing(mount, local, given.rows),
            training("DeepFM", mount, local, given.steps, given.rounds, []),
            training("a small DeepFM", mount, local, 20 * given.steps, given.rounds, small),
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
