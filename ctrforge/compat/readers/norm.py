"""Reads HugeCTR's Norm format: a list of files, each with a header and rows of varying length.

A row has its labels and dense values as float32, and then for each slot an int32 count and that many keys.
With checksums, the header and each row stand between their length as an int32 and the low byte of their sum.
"""

import itertools
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from ctrforge.compat.readers.binary import check_finite, key_type, keys_of, map_bytes
from ctrforge.compat.readers.options import ReaderOptions
from ctrforge.data.batch import Batch, rebatched, spans
from ctrforge.data.file_list import is_file_list
from ctrforge.errors import DataError
from ctrforge.graph.graph import DataLayer
from ctrforge.io.paths import local_path, read_text
from ctrforge.jit.decorators import inline, serial

# Eight int64: a flag for checksums, the counts of rows, labels, dense values and slots, and three spare.
HEADER_BYTES = 64
_ROWS_PER_BLOCK = 8192


class NormFiles:
    """The files of a Norm file list, which are read one after another."""

    def __init__(self, file_list: str, data: DataLayer, options: ReaderOptions) -> None:
        self._data = data
        self._options = options
        self._files = [(file, self._read_header(file)) for file in _listed_files(local_path(file_list))]
        self.rows = sum(rows for _, rows in self._files)
        if not self.rows:
            raise DataError(f"the files of {file_list} have no rows. Write the data again.")

    def batches(self, size: int, repeat: bool) -> Generator[Batch, None, None]:
        """Yields batches that run on from one file to the next, and with `repeat` round to the first."""
        files = itertools.cycle(self._files) if repeat else self._files
        yield from rebatched((block for file, rows in files for block in self._blocks(file, rows)), size)

    def _read_header(self, file: Path) -> int:
        """Checks a file's header against the model, and returns the file's number of rows."""
        start = map_bytes(file)[: HEADER_BYTES + 5].tobytes()
        has_checksums = int.from_bytes(start[:4], "little") == HEADER_BYTES
        header = start[4 * has_checksums :][:HEADER_BYTES]
        flag, rows, labels, dense, slots = np.frombuffer(header.ljust(HEADER_BYTES), "<i8", 5).tolist()
        is_intact = not has_checksums or start[-1] == sum(header) % 256
        if len(header) < HEADER_BYTES or flag != has_checksums or rows < 0 or not is_intact:
            raise DataError(
                f"{file} does not start with a Norm header. Check data_reader_type, or write the file again."
            )
        if has_checksums != self._options.has_checksums:
            found, name = ("has", "Sum") if has_checksums else ("has no", "Non")
            raise DataError(f"{file} {found} checksums. Give the reader check_type=hugectr.Check_t.{name}.")
        data = self._data
        # Only the total width counts: labels and dense values are one block.
        if (labels + dense, slots) != (data.label_width + data.dense_width, sum(data.slot_counts)):
            counts = "{} labels, {} dense values and {} slots".format
            raise DataError(
                f"the model takes {counts(data.label_width, data.dense_width, sum(data.slot_counts))}, "
                f"but {file} has {counts(labels, dense, slots)}. Use data that fits."
            )
        return int(rows)

    def _blocks(self, file: Path, rows: int) -> Iterator[Batch]:
        """Yields a file's rows, some thousands at a time."""
        data, has_checksums = self._data, bool(self._options.has_checksums)
        content = map_bytes(file)
        stored_key = key_type(self._options.i64)
        width = data.label_width + data.dense_width
        ends = np.cumsum(data.slot_counts, dtype=int)
        position = HEADER_BYTES + 5 * has_checksums
        for first in range(0, rows, _ROWS_PER_BLOCK):
            count = min(_ROWS_PER_BLOCK, rows - first)
            row_starts = np.empty(count, np.int64)
            key_starts, lengths = np.empty((2, count, sum(data.slot_counts)), np.int64)
            found, position = _locate_rows(
                content, position, has_checksums, width, stored_key.itemsize, row_starts, key_starts, lengths
            )
            if found < count or (first + count == rows and position != len(content)):
                place = f"at row {first + found + 1:,}" if found < count else f"after row {rows:,}"
                raise DataError(
                    f"{file} is damaged {place} of {rows:,}, or its keys don't have "
                    f"{8 * stored_key.itemsize} bits. Check i64_input_key, or write the file again."
                )
            numbers = _at_any_byte(content, np.dtype("<f4"))[row_starts[:, None] + 4 * np.arange(width)]
            check_finite(numbers, file, first, "Write the file again.")
            sparse = []
            for starts, counts, _ in zip(
                np.split(key_starts, ends, axis=1), np.split(lengths, ends, axis=1), ends, strict=False
            ):
                flat = counts.reshape(-1)
                places = np.repeat(starts, flat) + stored_key.itemsize * spans(np.zeros_like(flat), flat)
                sparse.append(keys_of(_at_any_byte(content, stored_key)[places], counts))
            labels, dense = np.split(numbers, [data.label_width], axis=1)
            yield Batch(labels.copy(), dense.copy(), tuple(sparse))


def _listed_files(file_list: Path) -> list[Path]:
    """The files that a list announces. Extra lines are ignored, as HugeCTR's generator writes some."""
    if not is_file_list(file_list):
        raise DataError(
            f"{file_list} is not a file list, whose first line is the count of files. Give such a list."
        )
    count, *entries = [line.strip() for line in read_text(file_list, DataError).splitlines() if line.strip()]
    if not 0 < int(count) <= len(entries):
        raise DataError(f"{file_list} announces {count} files but lists {len(entries)}. Correct the list.")
    return [local_path(entry) for entry in entries[: int(count)]]


def _at_any_byte(content: np.ndarray, kind: np.dtype) -> np.ndarray:
    """A view of bytes whose element `i` is the value that starts at byte `i`. Checksums misalign the rows."""
    return np.ndarray(len(content) - kind.itemsize + 1, kind, content.data, strides=(1,))


@inline
def _count_at(content: np.ndarray, position: int) -> int:
    """Reads four bytes as an unsigned number, so that a negative count is too large for any file's row."""
    value = 0
    for byte in range(4):
        value |= int(np.int64(content[position + byte])) << 8 * byte
    return value


@serial
def _locate_rows(
    content: np.ndarray,
    position: int,
    has_checksums: bool,
    width: int,
    key_bytes: int,
    row_starts: np.ndarray,
    key_starts: np.ndarray,
    lengths: np.ndarray,
) -> tuple[int, int]:
    """Finds the byte at which each row's `width` numbers and each slot's keys start, and the counts of keys.

    Returns the number of intact rows before any damaged one, and the position after them.
    """
    for row in range(len(row_starts)):
        start = position + 4 if has_checksums else position
        end = start + 4 * width
        row_starts[row] = start
        for slot in range(lengths.shape[1]):
            if end + 4 > len(content):
                return row, position
            lengths[row, slot] = _count_at(content, end)
            key_starts[row, slot] = end + 4
            end += 4 + key_bytes * lengths[row, slot]
        if end + has_checksums > len(content):
            return row, position
        if has_checksums:
            total = 0
            for byte in range(start, end):
                total += int(np.int64(content[byte]))
            if _count_at(content, position) != end - start or total % 256 != content[end]:
                return row, position
        position = end + has_checksums
    return len(row_starts), position
