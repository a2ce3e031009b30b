"""Reads small Parquet files whole, on several threads, and keeps some for the next pass.

Opening a file and each of its columns costs far more than decoding a few hundred rows.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from ctrforge.data.parquet import open_parquet
from ctrforge.errors import CtrforgeError
from ctrforge.io import mirror
from ctrforge.runtime.environment import usable_cores
from preprocess.readers.formats import is_parquet
from preprocess.readers.sources import Source

_MAX_FILE_BYTES = 64 << 10
_MAX_ROWS = 2048
_MIN_FILES = 16
_FILES_AT_ONCE = 128
_MAX_KEPT_BYTES = 64 << 20


def with_small_tables(sources: Sequence[Source], columns: int) -> Iterator[tuple[Source, pa.Table | None]]:
    """Yields each source with its whole table if it is one of many small Parquet files, or else with None.

    `columns` is the number of columns that are wanted. A file with many more is not read whole.
    """
    if len(sources) < _MIN_FILES:
        yield from ((source, None) for source in sources)
        return
    bytes_left = _MAX_KEPT_BYTES
    with ThreadPoolExecutor(usable_cores(), thread_name_prefix="ctrforge-reader") as pool:
        for start in range(0, len(sources), _FILES_AT_ONCE):
            group = sources[start : start + _FILES_AT_ONCE]
            new = [source for source in group if not source.kept]
            tables = dict(zip(map(id, new), pool.map(_read, new, [columns] * len(new)), strict=True))
            for source in group:
                table, nbytes = source.kept[0] if source.kept else tables[id(source)]
                bytes_left -= nbytes
                source.kept[:] = [(table, nbytes)] if bytes_left >= 0 else []
                yield source, table


def _read(source: Source, columns: int) -> tuple[pa.Table | None, int]:
    """A small Parquet file's table and its size in memory, or `(None, 0)` for any other source."""
    try:
        if not source.is_file or mirror.fetch(source.content).stat().st_size > _MAX_FILE_BYTES:
            return None, 0
        if not is_parquet(source.content):
            return None, 0
        with open_parquet(source.content) as file:
            if file.metadata.num_rows > _MAX_ROWS or file.metadata.num_columns > 2 * columns + 8:
                return None, 0
            table = file.read(use_threads=False)
    except (OSError, CtrforgeError):  # the usual way of reading reports this, in the order of the files
        return None, 0
    return table, table.get_total_buffer_size() + 500 * table.num_columns
