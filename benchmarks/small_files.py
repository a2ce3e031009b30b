"""Preprocessing 2,000 small files, against one file of the same rows.

python -m benchmarks.small_files [--rounds N] [--formats SUFFIX...]
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.memory import measure
from benchmarks.timing import verdict
from ctrforge.data import criteo

FILES, ROWS_IN_A_FILE = 2000, 40
SECONDS_FOR_A_FILE = 0.002


def write(table: pa.Table, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".parquet":
        pq.write_table(table, file)
        return
    with pa.output_stream(file) as stream:  # compresses by the suffix
        csv.write_csv(table, stream, csv.WriteOptions(quoting_style="none"))


def compare(table: pa.Table, suffix: str, flags: list[object], folder: Path, rounds: int) -> bool:
    write(table, folder / f"one/log{suffix}")
    for number in range(FILES):
        rows = table.slice(number * ROWS_IN_A_FILE, ROWS_IN_A_FILE)
        write(rows, folder / f"many/part-{number:05}{suffix}")
    times: dict[str, list[float]] = {"one": [], "many": []}
    for _ in range(rounds + 1):
        for name, own in times.items():
            own.append(measure("preprocess", "--train", folder / name, *flags, "--output", folder / "out")[1])
    shutil.rmtree(folder)
    one, many = (statistics.median(own[1:]) for own in times.values())
    print(
        f"{suffix[1:]}, {table.num_columns} columns, {' '.join(map(str, flags))}: {one:.2f} s as one file, "
        f"{many:.2f} s as {FILES:,}, which is {1000 * (many - one) / FILES:.2f} ms more for each"
    )
    return verdict("at most twice the time, plus 2 ms a file", many <= 2 * one + FILES * SECONDS_FOR_A_FILE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--formats", nargs="+", default=["csv", "csv.gz", "parquet"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        log = Path(name, "log.tsv")
        measure("generate", "--rows", FILES * ROWS_IN_A_FILE, "--output", log)
        wide = csv.read_csv(
            log, csv.ReadOptions(column_names=criteo.COLUMNS), csv.ParseOptions(delimiter="\t")
        )
        narrow = wide.select(["label", "I1", "I2", "C1", "C2", "C3"])
        # Inferring roles and splitting each take a pass over the files, so this is the costliest case.
        inferred: list[object] = ["--label", "label", "--valid_fraction", 0.1]
        cases = [(narrow, inferred), (wide, ["--preset", "criteo"]), (wide, inferred)]
        met = [
            compare(table, f".{suffix}", flags, Path(name, "files"), given.rounds)
            for suffix in given.formats
            for table, flags in cases
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
