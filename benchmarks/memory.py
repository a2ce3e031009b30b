"""Peak memory in training, against the sizes declared.

python -m benchmarks.memory [--rows N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(*arguments: object) -> tuple[float, float]:
    return measure_process([sys.executable, "-m", "ctrforge", *arguments])


def measure_process(words: list[object]) -> tuple[float, float]:
    """Its peak resident mebibytes and its seconds."""
    started, command = time.perf_counter(), list(map(str, words))
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), time.perf_counter() - started


def compare(title: str, base: list[object], other: list[object]) -> None:
    measure(*base)  # compiles the kernels
    (base_peak, base_seconds), (peak, seconds) = measure(*base), measure(*other)
    print(
        f"{title}: {base_peak:.0f} -> {peak:.0f} MiB ({peak / base_peak:.2f} times), "
        f"{base_seconds:.1f} -> {seconds:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log, data = folder / "log.tsv", folder / "train"
        measure("generate", "--rows", rows, "--output", log)
        measure("preprocess", "--preset", "criteo-classic", "--train", log, "--output", folder)
        train = ["train", "-t", data, "-v", data, "-i", 100, "-r", 0, "--model_dir", folder / "model"]
        train += ["--max_eval_batches", 10, "--eval_batches", 10, "--restart"]
        compare(
            "train, true slot sizes -> a billion each", train, [*train, "--slot_size_array", *[10**9] * 26]
        )


if __name__ == "__main__":
    main()
