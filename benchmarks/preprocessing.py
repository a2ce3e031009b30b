"""Preprocessing beside NVTabular and Polars, at ten times the rows, and under a memory limit.

python -m benchmarks.preprocessing [--nvtabular_python PATH] [--only peers|polars|scale|limit] [--rows N]
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.memory import measure, measure_process

ROUNDS = 5
# The least time that each peer should take, as a multiple of ours.
TARGETS = {"Polars": 1.1, "NVTabular": 10}
LIMIT_MIB, VALUE_BYTES = 700, 128
PEERS = Path(__file__).with_name("preprocessing_peers.py")


def ours(log: Path) -> tuple[float, float]:
    output = log.with_name("ours")
    shutil.rmtree(output, ignore_errors=True)
    return measure("preprocess", "--preset", "criteo-classic", "--train", log, "--output", output)


def beside_peers(log: Path, nvtabular_python: str | None) -> bool:
    def peer(python: str, name: str) -> tuple[float, float]:
        return measure_process([python, PEERS, name, log, log.with_name(name)])

    runs = {"ctrforge": [], "Polars": []}
    if nvtabular_python:
        runs["NVTabular"] = [peer(nvtabular_python, "nvtabular")]
    for _ in range(ROUNDS):
        runs["ctrforge"].append(ours(log))
        runs["Polars"].append(peer(sys.executable, "polars"))
    seconds = {name: statistics.median(run[1] for run in own) for name, own in runs.items()}
    for name, own in runs.items():
        ratio = seconds[name] / seconds["ctrforge"]
        print(f"{name:10}{seconds[name]:6.1f} s, {ratio:5.2f} times ours; {max(own)[0]:5.0f} MiB")
    return all(seconds[name] >= TARGETS.get(name, 1) * seconds["ctrforge"] for name in runs)


def at_scale(log: Path) -> bool:
    with open(tenfold := log.with_name("tenfold.tsv"), "wb") as target:
        for _ in range(10):
            with open(log, "rb") as source:
                shutil.copyfileobj(source, target)
    (peak, seconds), (larger_peak, longer) = ours(log), ours(tenfold)
    tenfold.unlink()
    print(
        f"ten times the rows: {longer / seconds:.1f} times the time ({seconds:.1f} -> {longer:.1f} s), ",
        end="",
    )
    print(f"{larger_peak / peak:.2f} times the memory ({peak:.0f} -> {larger_peak:.0f} MiB)")
    return longer <= 11 * seconds and larger_peak <= 1.3 * peak


def under_a_limit(folder: Path) -> bool:
    """Every value differs, and every one gets an id."""
    count, random = 3 * (LIMIT_MIB << 20) // VALUE_BYTES + 1, np.random.default_rng(0)
    with open(folder / "distinct.csv", "wb") as file:
        file.write(b"value,label\n")
        for start in range(0, count, 1 << 16):
            lines = np.frombuffer(
                random.bytes(min(count - start, 1 << 16) * VALUE_BYTES // 2).hex().encode(), f"S{VALUE_BYTES}"
            )
            file.write(b",1\n".join(lines) + b",0\n")
    (folder / "recipe.yaml").write_text("{label: label, features: [{columns: value, operators: Categorify}]}")
    flags = [
        "--train",
        folder / "distinct.csv",
        "--workflow",
        folder / "recipe.yaml",
        "--output",
        folder / "distinct",
    ]
    peak, seconds = measure("preprocess", *flags, "--memory_limit", f"{LIMIT_MIB}MiB")
    print(f"{count:,} distinct values of {3 * LIMIT_MIB} MiB under a limit of {LIMIT_MIB}: ", end="")
    print(f"a peak of {peak:.0f} MiB ({peak / LIMIT_MIB:.2f} times), {seconds:.0f} s")
    return peak <= 1.2 * LIMIT_MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvtabular_python", default=".venv-nvtabular/bin/python")
    parser.add_argument("--only", choices=["peers", "polars", "scale", "limit"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        log = Path(name, "log.tsv")
        if arguments.only != "limit":
            measure("generate", "--rows", arguments.rows, "--output", log)
            ours(log)  # compiles the kernels
        parts = {
            "peers": lambda: beside_peers(log, arguments.nvtabular_python),
            "scale": lambda: at_scale(log),
            "limit": lambda: under_a_limit(log.parent),
        }
        if arguments.only == "polars":  # the peers without NVTabular, which needs an environment of its own
            parts["polars"] = lambda: beside_peers(log, None)
        missed = [part for part, run in parts.items() if arguments.only in (None, part) and not run()]
    print(f"targets MISSED: {', '.join(missed)}" if missed else "targets met")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
