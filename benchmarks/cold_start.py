"""A fresh container's start and its speed, with the kernels that an image ships, beside a warm start.

python -m benchmarks.cold_start [--kernels DIR] [--rounds N]

A new copy of the packages with an empty numba cache and another processor's name stands for the container.
The kernels of this machine's level are first compiled into DIR, unless it has them. That takes some minutes.
"""

import argparse
import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ctrforge.jit.shipped import FOLDER_VARIABLE

ROOT = Path(__file__).parents[1]
PACKAGES = ("ctrforge", "inference", "preprocess", "trainer")
MAX_EXTRA_SECONDS, MAX_STEP_RATIO = 2.0, 1.05
FIRST_TIMED_STEP, LAST_STEP = 8, 88
FIGURES = ("first step, s", "first step, CPU s", "a step, ms", "a step, CPU ms")


class Installation:
    """A copy of the packages in `folder`, whose processes get `variables` and an empty numba cache."""

    def __init__(self, folder: Path, **variables: str) -> None:
        for package in PACKAGES:
            shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
        compileall.compile_dir(folder, quiet=1)  # as pip does
        self._folder = folder
        inherited = {name: value for name, value in os.environ.items() if name != FOLDER_VARIABLE}
        own = {"PYTHONPATH": str(folder), "NUMBA_CACHE_DIR": str(folder / "cache")}
        self._environment = {**inherited, **own, **variables}

    def start(self, *words: object) -> subprocess.Popen:
        command = [sys.executable, *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self._folder, env=self._environment, **pipes)

    def run(self, *words: object) -> None:
        process = self.start(*words)
        output, _ = process.communicate()
        if process.returncode:
            raise SystemExit(output)

    def compiled(self) -> list[str]:
        """The kernels that its processes have had to compile."""
        return sorted(file.name.partition("-")[0] for file in self._folder.rglob("*.nbi"))


def cpu_seconds(process: int) -> float:
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def train(installation: Installation, data: Path) -> list[float]:
    """Trains DeepFM on one thread, and returns the `FIGURES`."""
    flags = ["-t", data / "train", "-v", data / "valid", "--model_dir", data / "model", "--restart"]
    flags += ["-i", LAST_STEP, "-r", 0, "--display_interval", 1, "--device", "cpu", "--threads", 1]
    started, clocks, output = time.perf_counter(), {}, []
    with installation.start("-m", "ctrforge", "train", *flags) as process:
        for line in process.stdout:
            output.append(line)
            if line.startswith("step "):
                now = time.perf_counter() - started, cpu_seconds(process.pid)
                clocks.setdefault(int(line.split()[1]), now)
    if process.returncode:
        raise SystemExit("".join(output))
    timed = zip(clocks[FIRST_TIMED_STEP], clocks[LAST_STEP], strict=True)
    return [*clocks[1], *(1000 * (end - start) / (LAST_STEP - FIRST_TIMED_STEP) for start, end in timed)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        kernels = (arguments.kernels or folder / "kernels").absolute()
        shipped = {FOLDER_VARIABLE: str(kernels)}
        if not kernels.exists():
            Installation(folder / "build", **shipped).run(
                ROOT / "docker/precompile.py", "--strict", "--levels"
            )
        fresh = Installation(folder / "fresh", NUMBA_CPU_NAME="sapphirerapids", **shipped)
        warm = Installation(folder / "warm")
        log, data = folder / "log.tsv", folder / "data"
        fresh.run("-m", "ctrforge", "generate", "--rows", 80_000, "--output", log)
        recipe = ["--preset", "criteo", "--valid_fraction", 0.05]
        fresh.run("-m", "ctrforge", "preprocess", "--train", log, "--output", data, *recipe)

        runs = {"nothing compiled": [train(warm, data)], "warm": [], "shipped kernels": []}
        for _ in range(arguments.rounds):
            runs["warm"].append(train(warm, data))
            runs["shipped kernels"].append(train(fresh, data))
        fresh.run(
            "-m", "ctrforge", "evaluate", "--model_dir", data / "model", "--data", log, "--group_by", "C1"
        )
        compiled = fresh.compiled()

    medians = {name: list(map(statistics.median, zip(*own, strict=True))) for name, own in runs.items()}
    print(" " * 18, *(f"{title:>18}" for title in FIGURES))
    for name, figures in medians.items():
        print(f"{name:18}", *(f"{figure:18.2f}" for figure in figures))
    print(
        f"compiled in the fresh copy, to preprocess, train and evaluate: {', '.join(compiled) or 'nothing'}"
    )
    ours, base = medians["shipped kernels"], medians["warm"]
    is_met = not compiled and ours[0] <= base[0] + MAX_EXTRA_SECONDS and ours[3] <= MAX_STEP_RATIO * base[3]
    print("targets met" if is_met else "targets MISSED")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
