"""Whole processes: the wait for the first step, ten times the rows, and raw Criteo rows to a target AUC.

.venv-peers/bin/python -m benchmarks.whole_job [--criteo FOLDER] [--only PART...]
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.memory import measure, measure_process
from benchmarks.timing import spread, verdict
from benchmarks.workload import SMALL_SLOTS, power_law_dataset

ROUNDS, ROWS, TARGET_AUC = 5, 524_288, 0.762
COMMANDS, PEER = "ctrforge's two commands", "pandas and DeepCTR-Torch"
_JOB = """
import sys
from preprocess import preprocess
from trainer import train
data = preprocess(preset="criteo", train=sys.argv[1], valid=sys.argv[2], output=sys.argv[4])
folders = {"train_data": data["train"], "valid_data": data["valid"], "model_dir": sys.argv[4] + "/model"}
train(**folders, target=sys.argv[3])
"""


def seconds_until(words: list[object], prefix: str) -> float:
    """Until Python prints such a line on stderr."""
    started, command = time.perf_counter(), [sys.executable, *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith(prefix))
        seconds = time.perf_counter() - started
        process.communicate()
    return seconds


def start(folder: Path, criteo: Path | None) -> bool:
    train, valid = (
        power_law_dataset(folder / str(rows), SMALL_SLOTS, rows).source for rows in (131_072, 16_384)
    )
    ours = ["-m", "ctrforge", "train", "-t", train, "-v", valid, "--model_dir", folder / "m", "--restart"]
    ours += ["-i", 1, "--display_interval", 1]
    bare = ["-c", "import sys, torch; print('done', file=sys.stderr)"]
    pairs = [(seconds_until(ours, "step"), seconds_until(bare, "done")) for _ in range(ROUNDS + 1)][1:]
    first, importing = (statistics.median(column) for column in zip(*pairs, strict=True))
    more = sorted(a - b for a, b in pairs)
    print(f"first step done after {first:.2f} s, `import torch` after {importing:.2f} s: ", end="")
    print(f"{statistics.median(more):.2f} s more ({more[0]:.2f} to {more[-1]:.2f})")
    return verdict("at most 1.5 s more", statistics.median(more) <= 1.5)


def scale(folder: Path, criteo: Path | None) -> bool:
    """With slots small enough for the first run to meet nearly every key, as memory follows the keys."""
    slots = tuple(min(size, 10_000) for size in SMALL_SLOTS)
    valid, runs = power_law_dataset(folder / "valid", slots, 16_384).source, []
    for rows in (ROWS, 10 * ROWS):
        data = power_law_dataset(folder / "scaled", slots, rows).source
        flags = ["--model_dir", folder / "m", "--num_epochs", 1, "-r", 0, "--restart"]
        runs.append(measure("train", "-t", data, "-v", valid, *flags))
    (peak, seconds), (larger_peak, longer) = runs
    print(
        f"an epoch of ten times {ROWS:,} rows: {longer / seconds:.1f} times the time ({seconds:.1f} -> ",
        end="",
    )
    print(f"{longer:.1f} s), {larger_peak / peak:.2f} times the memory ({peak:.0f} -> {larger_peak:.0f} MiB)")
    return verdict("linear time and flat memory", longer <= 11 * seconds and larger_peak <= 1.1 * peak)


def job(folder: Path, criteo: Path | None) -> bool:
    if criteo is None:
        print("the job on Criteo's rows is left out: name a folder with train.tsv.gz and valid.tsv.gz")
        return True
    train, valid, output = criteo / "train.tsv.gz", criteo / "valid.tsv.gz", folder / "job"
    data = ["-t", output / "train", "-v", output / "valid", "--model_dir", output / "model"]
    peer = ["-m", "benchmarks.deepctr", train, valid, TARGET_AUC]
    jobs = {
        COMMANDS: [
            [
                "-m",
                "ctrforge",
                "preprocess",
                "--preset",
                "criteo",
                "--train",
                train,
                "--valid",
                valid,
                "--output",
                output,
            ],
            ["-m", "ctrforge", "train", *data, "--target", TARGET_AUC],
        ],
        "ctrforge, from Python": [["-c", _JOB, train, valid, TARGET_AUC, output]],
        **{f"{PEER} on {library}": [[*peer, library]] for library in ("MKL", "oneDNN")},
    }
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(ROUNDS + 1):
        for name, processes in jobs.items():
            times[name].append(sum(measure_process([sys.executable, *words])[1] for words in processes))
            if output.exists():
                assert json.loads((output / "model/metrics.json").read_text())["auc"] >= TARGET_AUC
                shutil.rmtree(output)
    ratios = {name: spread(own[1:], times[COMMANDS][1:]) for name, own in times.items()}
    print(f"raw rows to AUC {TARGET_AUC}")
    for name, own in times.items():
        print(f"  {name:40}{statistics.median(own[1:]):6.1f} s  {ratios[name][1]}")
    return verdict("faster than the peer", all(ratios[name][0] > 1 for name in jobs if name.startswith(PEER)))


def main() -> int:
    parts = {part.__name__: part for part in (start, scale, job)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--criteo", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = [parts[name](Path(folder), given.criteo) for name in given.only]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
