"""Tells a raw file's format and compression by its first bytes, and opens it."""

import contextlib
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import pyarrow as pa

from ctrforge.errors import DataError, listing
from ctrforge.io import mirror

COMPRESSION_SUFFIXES = {"gz", "gzip", "bz2", "zst", "zstd", "xz", "lz4", "br", "deflate", "zip"}
_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d(1AY&SY|\x17rE8P)": "bz2",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"\xfd7zXZ": "xz",
    rb"PK(\x03\x04|\x05\x06)": "zip",
}
# These two have no signature. Arrow's gzip codec also reads Hadoop's zlib streams.
_CODECS_BY_SUFFIX = {".br": "brotli", ".deflate": "gzip"}

OTHER_COLUMNS = "it does not have the table's columns."
_UNPACK = "Unpack it, and give the files in it."
_CONVERT = "Convert it to Parquet, CSV or JSON Lines."
_BINARY_FORMATS = {
    rb".{257}ustar": ("a tar archive", _UNPACK),
    rb"7z\xbc\xaf": ("a 7z archive", _UNPACK),
    rb"Rar!\x1a": ("a RAR archive", _UNPACK),
    rb"PAR1": ("compressed or archived Parquet", _UNPACK),
    b"|".join(_CODECS): ("compressed twice", _UNPACK),
    rb"\xff\x06\x00\x00sNaPpY": ("compressed with Snappy", _UNPACK),
    rb"\x89LZO": ("compressed with LZO", _UNPACK),
    rb"\xd0\xcf\x11\xe0": ("a spreadsheet", _CONVERT),
    rb"Obj\x01": ("an Avro file", _CONVERT),
    rb"ORC[^\w ,;|]": ("an ORC file", _CONVERT),
    rb"ARROW1|FEA1|\xff\xff\xff\xff": ("an Arrow IPC (Feather) file", _CONVERT),
    rb"SEQ[\x01-\x06]": ("a Hadoop SequenceFile", _CONVERT),
    rb"SQLite format 3": ("an SQLite database", _CONVERT),
    rb".{8}DUCK": ("a DuckDB database", _CONVERT),
    rb"\x89HDF": ("an HDF5 file", _CONVERT),
    rb"\x93NUMPY": ("a NumPy array", _CONVERT),
    # A record's length in eight bytes, its checksum, and the first field of a tf.train.Example.
    rb".{3}\x00{5}.{4}\n": ("a TFRecord file", _CONVERT),
    rb"\x80[\x02-\x05]": ("a Python pickle", _CONVERT),
}
_BINARY_FORMATS_BY_SUFFIX = {".snappy": "compressed with Snappy", ".lz4": "compressed with Hadoop's LZ4"}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_SAMPLE_BYTES = 512

_NUMBER = r"[-+]?[\d.]+(e[-+]?\d+)?"
_SPARSE_FORMATS = {
    "libffm": rf"{_NUMBER}(\s\d+:\d+:{_NUMBER})+\s*",
    "libsvm": rf"{_NUMBER}(\sqid:\d+)?(\s\d+:{_NUMBER})+\s*(#.*)?",
    "Vowpal Wabbit": r"(-?\d\S* ([^\s|]+ ){0,2}[^\s|]*)?\|[^\s|]* [^\s|].*",
}


class NotATableError(DataError):
    """A file is not damaged, but is not the table that is wanted, or not in a format that can be read."""

    # The same fact without the file's name, for a list of files that are passed over.
    reason = OTHER_COLUMNS


def other_format_error(source: object, description: str, remedy: str) -> NotATableError:
    """The error for a file in a format that is not read. `description` is a phrase such as `an Avro file`."""
    error = NotATableError(f"{source} is {description}.", remedy)
    error.reason = f"it is {description}. {remedy}"
    return error


def is_parquet(path: Path) -> bool:
    """Whether a file is Parquet, by its first bytes or its suffix. An empty file is not."""
    try:
        with open(mirror.fetch(path), "rb", buffering=0) as stream:
            start = stream.read(4)
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}. Check its owner and mode.") from None
    return start == b"PAR1" or (bool(start) and path.suffix.lower() == ".parquet")


@contextlib.contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file as a stream of its uncompressed bytes. A failure to read it raises DataError."""
    try:
        with open(mirror.fetch(path), "rb") as file:
            start = file.peek(_SAMPLE_BYTES)
            by_suffix = _CODECS_BY_SUFFIX.get(path.suffix.lower()) if start else None
            codec = next((name for pattern, name in _CODECS.items() if re.match(pattern, start)), by_suffix)
            if codec is None:
                yield file
            elif codec == "xz":
                with lzma.LZMAFile(file) as stream:
                    yield stream
            elif codec == "zip":
                yield _only_member(zipfile.ZipFile(file), path)
            else:
                yield pa.CompressedInputStream(file, codec)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno:
            raise DataError(f"{path} can't be read: {error.strerror}.", "Check the file.") from None
        raise DataError(
            f"{path} is truncated or damaged ({error}).", "Copy or download the file again."
        ) from None


def _only_member(archive: zipfile.ZipFile, path: Path) -> IO[bytes]:
    """Opens the one file in a zip archive, ignoring the hidden files that macOS adds."""
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.[^./]|__MACOSX)", name)]
    if {"[Content_Types].xml", "mimetype"} & set(names):
        raise other_format_error(path, "a spreadsheet or another office document", _CONVERT)
    if len(names) != 1:
        raise other_format_error(path, f"a zip archive of {len(names)} files ({listing(names, 3)})", _UNPACK)
    try:
        return archive.open(names[0])
    except (RuntimeError, NotImplementedError):
        raise other_format_error(
            path, "a zip archive with a password or an unusual compression", _UNPACK
        ) from None


def refuse_binary_format(start: bytes, path: Path) -> None:
    """Raises NotATableError if a file's first uncompressed bytes are those of a known binary format."""
    start = start[:_SAMPLE_BYTES]
    if not _CONTROL_BYTE.search(start):  # a header may begin with the same letters as a signature
        return
    for pattern, (name, remedy) in _BINARY_FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            raise other_format_error(path, name, remedy)
    if start.startswith(b"\0") and path.suffix.lower() in _BINARY_FORMATS_BY_SUFFIX:
        raise other_format_error(path, _BINARY_FORMATS_BY_SUFFIX[path.suffix.lower()], _UNPACK)


def refuse_sparse_format(lines: Sequence[str], source: str) -> None:
    """Raises NotATableError if most of a file's first lines are in the format of libsvm or a similar tool."""
    lines = [line for line in lines if line.strip()]
    for name, pattern in _SPARSE_FORMATS.items():
        if 2 * sum(bool(re.fullmatch(pattern, line, re.IGNORECASE)) for line in lines) > len(lines):
            raise other_format_error(
                source,
                f"in {name} format",
                "Convert it to Parquet, CSV or JSON Lines, with one column for each feature.",
            )
