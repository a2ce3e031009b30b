"""A text file, plain or gzipped and in any Unicode encoding, as UTF-8 chunks of whole lines."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from ctrforge.errors import DataError
from ctrforge.store.paths import encoding_of

CHUNK_BYTES = 8 << 20
MAX_LINE_BYTES = 1 << 20
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each chunk with the number of its first line. Every line ends in a line feed."""
    line, rest = 1, b""
    for piece in _utf8_pieces(path):
        text = rest + piece
        # A final carriage return waits for the line feed that may follow it.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        chunk, rest = _with_line_feeds(text[:end]), text[end:]
        if chunk:
            yield line, _checked(chunk, line, path)
            line += chunk.count(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            raise DataError(
                f"{path}, line {line}: it is over {MAX_LINE_BYTES:,} bytes long. Is this a table?"
            )
    if rest := rest.rstrip(b"\r\x1a"):  # DOS tools end a file with Ctrl-Z
        yield line, _checked(rest + b"\n", line, path)


def _with_line_feeds(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def _checked(chunk: bytes, line: int, path: Path) -> bytes:
    try:
        if not chunk.isascii():
            chunk.decode()
            # Files that were joined end to end have a byte-order mark in the middle.
            chunk = chunk.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        position, cause = chunk.find(b"\0"), "it holds a NUL byte, so it is not UTF-8 text"
    except UnicodeDecodeError as error:
        position, cause = error.start, "this is not UTF-8 text"
    if position >= 0:
        line += chunk.count(b"\n", 0, position)
        raise DataError(f"{path}, line {line}: {cause}. Save the file as UTF-8.")
    return chunk


def _utf8_pieces(path: Path) -> Iterator[bytes]:
    try:
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            piece = stream.read(CHUNK_BYTES)
            for signature, kind in _OTHER_FORMATS.items():
                if piece.startswith(signature):
                    raise DataError(f"{path} is {kind}. Give plain or gzipped text, or Parquet.")
            encoding = encoding_of(piece)
            decoder = None if encoding == "utf-8-sig" else codecs.getincrementaldecoder(encoding)()
            while piece:
                yield decoder.decode(piece).encode() if decoder else piece
                piece = stream.read(CHUNK_BYTES)
            if decoder:
                decoder.decode(b"", final=True)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise DataError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from None
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}. Check the file.") from None
