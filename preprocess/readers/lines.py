"""Reads a text file, plain or gzipped, in Unicode or Latin-1, as UTF-8 chunks of whole lines."""

import codecs
import gzip
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from ctrforge.errors import DataError
from ctrforge.io.paths import encoding_of

CHUNK_BYTES = 16 << 20
MAX_LINE_BYTES = 1 << 20
# What Windows puts where Latin-1 has control characters.
_WINDOWS_LETTERS = {code: bytes([code]).decode("cp1252", "ignore") or chr(code) for code in range(128, 160)}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


def read_lines(path: Path) -> Generator[tuple[int, bytes], None, None]:
    """Yields a file's chunks, each with the number of its first line. Every line ends in a line feed."""
    line = 1
    rest = b""
    for piece in _utf8_pieces(path):
        text = rest + piece
        # A final carriage return waits for the line feed that may follow it.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        chunk = _with_line_feeds(text[:end])
        rest = text[end:]
        if chunk:
            yield line, _checked(chunk, line, path)
            line += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))  # faster than `count`
        _check_lengths(rest, line, path)
    if rest := rest.rstrip(b"\r\x1a"):  # DOS tools end a file with Ctrl-Z
        yield line, _checked(rest + b"\n", line, path)


def _with_line_feeds(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def _checked(chunk: bytes, line: int, path: Path) -> bytes:
    """Returns a chunk as valid UTF-8, after refusing overlong lines and NUL bytes."""
    _check_lengths(chunk, line, path)
    if (position := chunk.find(b"\0")) >= 0:
        line += chunk.count(b"\n", 0, position)
        raise DataError(
            f"{path}, line {line}: it holds a NUL byte, so it is not UTF-8 text.", "Save the file as UTF-8."
        )
    if chunk.isascii():
        return chunk
    # Files that were joined end to end have a byte-order mark in the middle.
    chunk = chunk.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    return chunk if _is_utf8(chunk) else b"\n".join(map(_as_utf8, chunk.split(b"\n")))


def _check_lengths(text: bytes, line: int, path: Path) -> None:
    """Refuses a line that is longer than `MAX_LINE_BYTES`. `line` is the number of the first."""
    start = 0
    while len(text) - start > MAX_LINE_BYTES:
        if (end := text.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)) < 0:
            line += text.count(b"\n", 0, start)
            raise DataError(
                f"{path}, line {line}: it is over {MAX_LINE_BYTES:,} bytes long. Is this a table?"
            )
        start = end + 1


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


def _as_utf8(line: bytes) -> bytes:
    """Converts a line that is not UTF-8 from Windows-1252.

    Each line is decided alone, so that the result doesn't depend on where a chunk ends.
    """
    return line if _is_utf8(line) else line.decode("latin-1").translate(_WINDOWS_LETTERS).encode()


def _encoding(start: bytes) -> str:
    """Detects a file's encoding from its first bytes.

    Without a byte-order mark, UTF-16 is recognised by the zero halves of its first characters.
    """
    for encoding, (zeros, letters) in {"utf-16-le": (1, 0), "utf-16-be": (0, 1)}.items():
        if len(start) >= 8 and not any(start[zeros:8:2]) and all(start[letters:8:2]):
            return encoding
    return encoding_of(start)


def _utf8_pieces(path: Path) -> Iterator[bytes]:
    """Yields a file's bytes piece by piece, decompressed, and converted if they are UTF-16 or UTF-32."""
    try:
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            piece = stream.read(CHUNK_BYTES)
            for signature, kind in _OTHER_FORMATS.items():
                if piece.startswith(signature):
                    raise DataError(f"{path} is {kind}.", "Give plain or gzipped text, or Parquet.")
            encoding = _encoding(piece)
            decoder = None if encoding == "utf-8-sig" else codecs.getincrementaldecoder(encoding)()
            while piece:
                yield decoder.decode(piece).encode() if decoder else piece
                piece = stream.read(CHUNK_BYTES)
            if decoder:
                decoder.decode(b"", final=True)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise DataError(
            f"{path} is truncated or damaged ({error}).", "Copy or download the file again."
        ) from None
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}.", "Check the file.") from None
