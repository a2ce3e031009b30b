"""The CPU time of the shuffling reader and of `Batches`, over that of pyarrow decoding the same files.

python -m benchmarks.reader [--rounds N] [--batch_size N] [--threads N...]

With --threads, it also gives the reader's rows a second on that many threads, which needs an idle machine.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq

from benchmarks.workload import SMALL_SLOTS, power_law_dataset
from ctrforge.data.batch import rebatched
from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import WINDOW_ROWS, Reader
from ctrforge.loader import Batches

ROWS = 8 * WINDOW_ROWS
MAX_RATIO, MAX_SERIAL_SHARE = 2.5, 0.05


def row_groups(data: Dataset, checksums: bool) -> Iterable[object]:
    for part in data.parts:
        with pq.ParquetFile(part.path, pre_buffer=False, page_checksum_verification=checksums) as file:
            yield from (file.read_row_group(n, use_threads=False) for n in range(file.num_row_groups))


def epochs(reader: Reader, batch_size: int, count: int = 1) -> Iterable[object]:
    """What `Reader.forever` yields in some epochs, without the windows that it would read beyond them."""
    windows = itertools.islice(reader.windows(0, 0), count * ROWS // WINDOW_ROWS)
    return rebatched(reader.read_ahead(windows), batch_size)


def cpu_seconds(items: Callable[[], Iterable[object]]) -> tuple[float, float]:
    """The CPU time of going through the items: on all threads, and on the one that receives them."""
    process, thread = time.process_time(), time.thread_time()
    deque(items(), maxlen=0)
    return time.process_time() - process, time.thread_time() - thread


def overhead_seconds(reader: Reader) -> float:
    """Estimates how long the decoding threads hold the interpreter's lock in an epoch.

    That is the CPU time of their calls if every piece has one row, and pyarrow has already read it.
    """
    window = next(reader.windows(0, 0))
    tiny = replace(
        window, pieces=[replace(piece, rows=1) for piece in window.pieces], rows=len(window.pieces)
    )
    row = pq.ParquetFile(window.pieces[0].path).read_row_group(0).slice(0, 1)
    with mock.patch.object(pq.ParquetFile, "read_row_groups", return_value=row):
        return cpu_seconds(lambda: map(reader.read, [tiny] * (ROWS // WINDOW_ROWS)))[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, nargs="+", default=[])
    parser.add_argument("--batch_size", type=int, default=2048)
    arguments = parser.parse_args()
    batch_size = arguments.batch_size
    with tempfile.TemporaryDirectory() as folder:
        data = power_law_dataset(Path(folder, "data"), SMALL_SLOTS, ROWS)
        reader, batches = Reader(data, data.schema()), Batches(data.source, batch_size, shuffle=True)
        readers = {"the shuffling reader": reader, "Batches": batches._reader}  # noqa: SLF001
        contenders = {
            "pyarrow": lambda: row_groups(data, checksums=True),
            "pyarrow, no checksums": lambda: row_groups(data, checksums=False),
            "the shuffling reader": lambda: epochs(reader, batch_size),
            "Batches": lambda: batches,
        }
        rounds = [
            {name: cpu_seconds(items) for name, items in contenders.items()} for _ in range(arguments.rounds)
        ]
        is_met = True
        for name in contenders:
            total, receiving = (statistics.median(each[name][n] for each in rounds) for n in (0, 1))
            ratio = statistics.median(each[name][0] / each["pyarrow"][0] for each in rounds)
            line = f"{name:22}{total / ROWS * 1e9:5.0f} ns a row, {ratio:4.2f} times pyarrow"
            if name in readers:
                locked = statistics.median(overhead_seconds(readers[name]) for _ in range(arguments.rounds))
                share = (receiving + locked) / total
                line += f"; {share:.1%} serial ({receiving / total:.1%} on the receiving thread)"
                is_met &= ratio <= MAX_RATIO and share < MAX_SERIAL_SHARE
            print(line)
        for threads in arguments.threads:
            started = time.perf_counter()
            deque(epochs(Reader(data, data.schema(), threads), batch_size, 4 * threads), maxlen=0)
            rate = 4 * threads * ROWS / (time.perf_counter() - started)
            print(f"{threads:3} threads: {rate / 1e6:.1f} million rows a second")
    print("targets met" if is_met else "targets MISSED")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
