"""Reads a Parquet row group, refusing what cuDF v23.04.00 refuses (cpp/src/io/parquet/).

HugeCTR's reader threads do not catch cuDF's exceptions, so each refusal aborts the process. The cuDF that
goes with HugeCTR v25.03.00 is newer, and its limits are not simulated.
"""

import pyarrow.parquet as pq

from ._process import RELEASE, abort

_CODECS = {"UNCOMPRESSED", "GZIP", "SNAPPY", "BROTLI", "ZSTD"}
_ENCODINGS = {0: "PLAIN", 2: "PLAIN_DICTIONARY", 3: "RLE", 8: "RLE_DICTIONARY"}
# Field numbers in parquet.thrift: the three kinds of page within a PageHeader, and the encoding within each.
_COMPRESSED_SIZE, _DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 3, 5, 7, 8
_ENCODING_FIELDS = {_DATA_PAGE: 2, _DICTIONARY_PAGE: 2, _DATA_PAGE_V2: 4}
_IS_COMPRESSED = 7
# Type numbers in Thrift's compact protocol.
_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12


def _varint(file):
    value = shift = 0
    while True:
        (byte,) = file.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
        shift += 7


def _integer(file):
    zigzag = _varint(file)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _struct(file):
    """A Thrift struct by field number. Page headers use only these types."""
    fields, number = {}, 0
    while header := file.read(1)[0]:
        number, kind = number + (header >> 4) if header >> 4 else _integer(file), header & 15
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in _INTEGERS:
            fields[number] = _integer(file)
        else:
            fields[number] = {_BINARY: lambda file: file.read(_varint(file)), _STRUCT: _struct}[kind](file)
    return fields


def _check_pages(file, chunk):
    where = f"{file.name}, column {chunk.path_in_schema}"
    if chunk.compression not in _CODECS:
        abort(f"cuDF failure: Unsupported compression type ({where})")
    start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
    file.seek(start)
    while file.tell() < start + chunk.total_compressed_size:
        header = _struct(file)
        if any(
            header[page][field] not in _ENCODINGS
            for page, field in _ENCODING_FIELDS.items()
            if page in header
        ):
            abort(f"cuDF failure: Unsupported page encoding detected ({where})")
        # cuDF ignores this flag, and so decompresses a page that the writer stored as it was.
        if chunk.compression != "UNCOMPRESSED" and not header.get(_DATA_PAGE_V2, {}).get(
            _IS_COMPRESSED, True
        ):
            abort(f"cuDF failure: Error during decompression ({where})")
        file.seek(header[_COMPRESSED_SIZE], 1)


def read_row_group(path, number):
    """All the columns of a row group, since HugeCTR never asks for fewer."""
    with open(path, "rb") as file:
        parquet = pq.ParquetFile(file)
        if RELEASE == "v23.08.00":
            group = parquet.metadata.row_group(number)
            for column in range(group.num_columns):
                _check_pages(file, group.column(column))
        return parquet.read_row_group(number, use_threads=False)
