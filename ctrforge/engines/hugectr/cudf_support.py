"""Tells which Parquet files cuDF 23.04 can decode. HugeCTR reads through cuDF, and aborts on others."""

from pathlib import Path
from typing import BinaryIO

import pyarrow.parquet as pq

from ctrforge.data.parquet import open_parquet

_CODECS = {"UNCOMPRESSED", "SNAPPY", "GZIP", "BROTLI", "ZSTD"}
# Writers list BIT_PACKED for the repetition and definition levels of a column that has none.
_ENCODINGS = {"PLAIN", "RLE", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "BIT_PACKED"}
# A page header starts with the page's type. This is DATA_PAGE, version 1, in Thrift's compact protocol.
_V1_DATA_PAGE = b"\x15\x00"


def cudf_can_decode(file: Path) -> bool:
    """Whether cuDF supports the file's compression, encodings and page format."""
    with open_parquet(file) as parquet, open(file, "rb") as stream:
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        chunks = [[group.column(n) for n in range(group.num_columns)] for group in groups if group.num_rows]
        is_supported = all(
            chunk.compression in _CODECS and _ENCODINGS.issuperset(chunk.encodings)
            for group in chunks
            for chunk in group
        )
        # A writer uses one version of pages throughout a column, so the first row group stands for all.
        return is_supported and all(
            _has_readable_pages(chunk, stream) for group in chunks[:1] for chunk in group
        )


def _has_readable_pages(chunk: pq.ColumnChunkMetaData, stream: BinaryIO) -> bool:
    """Whether a column chunk is uncompressed or has version 1 pages.

    A compressed chunk may hold version 2 pages that are stored raw, which cuDF would try to decompress.
    """
    if chunk.compression == "UNCOMPRESSED":
        return True
    stream.seek(chunk.data_page_offset)
    return stream.read(len(_V1_DATA_PAGE)) == _V1_DATA_PAGE
