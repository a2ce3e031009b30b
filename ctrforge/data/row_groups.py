"""Writes one Parquet file from row groups that were encoded apart, so that many threads can encode them.

pyarrow's writer encodes on one thread. Here it writes each row group as a file of its own in memory. The
pages are then copied one after another, and the positions in each group's footer are corrected. pyarrow can't
change a position, so this module finds them in the footer's encoding, which is Thrift's compact protocol.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_MAGIC = b"PAR1"
# A file ends with the length of its footer and the magic bytes.
_TRAILER_BYTES = 8
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)

# The fields to correct, by their numbers in parquet.thrift. A dict stands for a struct, or a list of them.
_POSITION, _ORDINAL = "position", "ordinal"
_COLUMN_METADATA = {9: _POSITION, 10: _POSITION, 11: _POSITION}  # of the data, index and dictionary pages
_COLUMN_CHUNK = {2: _POSITION, 3: _COLUMN_METADATA}
_ROW_GROUP = {1: _COLUMN_CHUNK, 5: _POSITION, 7: _ORDINAL}
_FILE_METADATA = {4: _ROW_GROUP}
_MAX_ORDINAL = 2**15 - 1


class EncodedGroup:
    """A table, encoded as one row group with the `options` of pyarrow's ParquetWriter."""

    def __init__(self, table: pa.Table, options: Mapping[str, Any]) -> None:
        sink = pa.BufferOutputStream()
        # A page index would hold positions too.
        with pq.ParquetWriter(sink, table.schema, write_page_index=False, **options) as writer:
            writer.write_table(table, row_group_size=len(table))
        file = sink.getvalue()
        footer_bytes = int.from_bytes(file[-_TRAILER_BYTES : -len(_MAGIC)].to_pybytes(), "little")
        footer_start = file.size - _TRAILER_BYTES - footer_bytes
        self.pages = file[len(_MAGIC) : footer_start]
        self._footer = file[footer_start:-_TRAILER_BYTES].to_pybytes()

    def metadata(self, shift: int, ordinal: int) -> pq.FileMetaData:
        """The group's footer, for when `shift` bytes of other pages come before its own."""
        footer = b"".join(self._corrected(shift, ordinal)) if shift else self._footer
        return pq.read_metadata(pa.BufferReader(_MAGIC + footer + len(footer).to_bytes(4, "little") + _MAGIC))

    def _corrected(self, shift: int, ordinal: int) -> Iterator[bytes]:
        found: list[tuple[str, int]] = []
        _skip_struct(self._footer, 0, _FILE_METADATA, found)
        copied = 0
        for meaning, start in found:
            yield self._footer[copied:start]
            # Thrift stores a number that is not negative as its double. A position of 0 means none.
            doubled, copied = _read_varint(self._footer, start)
            if meaning == _ORDINAL:
                yield _varint(2 * min(ordinal, _MAX_ORDINAL))
            else:
                yield _varint(doubled and doubled + 2 * shift)
        yield self._footer[copied:]


def write_groups(path: Path, groups: Iterable[EncodedGroup]) -> int:
    """Writes one or more row groups of one schema as a Parquet file, and returns its number of rows."""
    footers = []
    with pa.OSFile(str(path), "wb") as file:
        file.write(_MAGIC)
        for ordinal, group in enumerate(groups):
            footers.append(group.metadata(file.tell() - len(_MAGIC), ordinal))
            file.write(group.pages)
        whole, *others = footers
        for footer in others:
            whole.append_row_groups(footer)
        sink = pa.BufferOutputStream()
        whole.write_metadata_file(sink)
        file.write(sink.getvalue()[len(_MAGIC) :])
    return whole.num_rows


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The unsigned number that starts at `at`, and the position after it."""
    number = bits = 0
    while data[at] > 0x7F:
        number |= (data[at] & 0x7F) << bits
        at, bits = at + 1, bits + 7
    return number | data[at] << bits, at + 1


def _skip_struct(data: bytes, at: int, wanted: Any, found: list[tuple[str, int]]) -> int:
    """Returns the position after a struct. It adds the meaning and start of each wanted field to `found`."""
    field = 0
    while header := data[at]:
        at += 1
        if header > 0x0F:
            field += header >> 4
        else:
            doubled, at = _read_varint(data, at)
            field = doubled // 2
        if (kind := header & 0x0F) > _FALSE:  # a boolean field's value is in its header
            at = _skip_value(data, at, kind, wanted and wanted.get(field), found)
    return at + 1


def _skip_value(data: bytes, at: int, kind: int, wanted: Any, found: list[tuple[str, int]]) -> int:
    """Returns the position after a value of the given kind."""
    if _I16 <= kind <= _I64:
        if wanted:
            found.append((wanted, at))
        while data[at] > 0x7F:
            at += 1
        return at + 1
    if kind == _STRUCT:
        return _skip_struct(data, at, wanted, found)
    if kind == _BINARY:
        size, at = _read_varint(data, at)
        return at + size
    if kind in (_LIST, _SET):
        count, item_kind = divmod(data[at], 16)
        count, at = _read_varint(data, at + 1) if count == 15 else (count, at + 1)
        for _ in range(count):
            at = _skip_value(data, at, item_kind, wanted, found)
        return at
    return at + {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}[kind]  # Parquet's footer has no maps
