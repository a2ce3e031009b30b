"""Reads a text file, in any compression and encoding, as UTF-8 chunks of whole lines."""

import codecs
from collections.abc import Generator, Iterator

import numpy as np

from ctrforge.errors import DataError
from ctrforge.io.encoding import detect_encoding, is_ascii
from preprocess.readers.formats import (
    NotATableError,
    open_decompressed,
    other_format_error,
    refuse_binary_format,
)
from preprocess.readers.sources import Source

CHUNK_BYTES = 16 << 20
MAX_LINE_BYTES = 1 << 20
# How far to read past a piece before detecting its encoding, so that its last character is whole.
_LOOKAHEAD_BYTES = 4096


def read_lines(source: Source) -> Generator[tuple[int, bytes], None, None]:
    """Yields a file's chunks, each with the number of its first line. Every line ends in a line feed."""
    line = 1
    rest = b""
    try:
        for piece in _utf8_pieces(source):
            if rest.endswith(b"\r"):
                piece = rest + piece
                rest = b""
            # A final carriage return waits for the line feed that may follow it.
            end = piece.rfind(b"\n") + 1
            end = piece.rfind(b"\r", end, -1) + 1 or end
            chunk = _with_line_feeds(rest + memoryview(piece)[:end]) if end else b""
            rest = piece[end:] if end else rest + piece
            if chunk:
                yield line, _checked(chunk, line, source.name)
                line += count_lines(chunk)
            _check_lengths(rest, line, source.name)
    except UnicodeError as error:
        raise _encoding_error(error, line, source) from None
    if rest := rest.rstrip(b"\r\x1a"):  # DOS tools end a file with Ctrl-Z
        yield line, _checked(rest + b"\n", line, source.name)


def count_lines(chunk: bytes) -> int:
    """Counts the line feeds in a chunk, several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))


def _with_line_feeds(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def _checked(chunk: bytes, line: int, source: str) -> bytes:
    """Returns a chunk without byte-order marks, after refusing overlong lines and NUL bytes."""
    _check_lengths(chunk, line, source)
    if (position := chunk.find(b"\0")) >= 0:
        line += chunk.count(b"\n", 0, position)
        raise (NotATableError if line == 1 else DataError)(
            f"{source}, line {line}: it holds a NUL byte, so it is not text.",
            "Check that the file is a table, and is not damaged.",
        )
    if codecs.BOM_UTF8[:1] not in chunk:  # one byte is found much faster than three
        return chunk
    # Files that were joined end to end have a byte-order mark in the middle.
    return chunk.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")


def _check_lengths(text: bytes, line: int, source: str) -> None:
    """Refuses a line that is longer than `MAX_LINE_BYTES`. `line` is the number of the first."""
    start = 0
    while len(text) - start > MAX_LINE_BYTES:
        if (end := text.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)) < 0:
            line += text.count(b"\n", 0, start)
            raise (NotATableError if line == 1 else DataError)(
                f"{source}, line {line}: it is over {MAX_LINE_BYTES:,} bytes long.", "Is this a table?"
            )
        start = end + 1


def _utf8_pieces(source: Source) -> Iterator[bytes]:
    """Yields a file's content piece by piece, decompressed and converted to UTF-8.

    Without --encoding, the first piece that is not ASCII decides the encoding.
    """
    encoding = source.encoding
    with open_decompressed(source.content) as stream:
        piece = stream.read(CHUNK_BYTES)
        refuse_binary_format(piece, source.content)
        while piece and not encoding and is_ascii(piece):
            yield piece
            piece = stream.read(CHUNK_BYTES)
        if not piece:
            return
        if not encoding:
            piece += stream.read(_LOOKAHEAD_BYTES - len(piece) % 4)  # UTF-32 has units of four bytes
            encoding = detect_encoding(piece, fallback="cp1252")
        decoder = codecs.getincrementaldecoder(encoding)()
        while piece:
            text = decoder.decode(piece)
            if not source.encoding and not encoding.startswith("utf-8") and "\0" not in text:
                source.warn_once(
                    encoding,
                    f"{source.name} is not UTF-8, and is read as {encoding}, as is any other file like it. "
                    "Name the files' encoding with --encoding, such as cp1252 or cp1251, to be sure.",
                )
            yield text.encode()
            piece = stream.read(CHUNK_BYTES)
        yield decoder.decode(b"", final=True).encode()


def _encoding_error(error: UnicodeError, line: int, source: Source) -> DataError:
    """The error for bytes that the file's encoding doesn't allow. `line` is where their piece begins."""
    is_binary = False
    if isinstance(error, UnicodeDecodeError):
        line += error.object.count(b"\n", 0, error.start)
        is_binary = error.encoding == "charmap" and b"\0" in error.object
    if is_binary:
        return other_format_error(source.name, "not text", "Give Parquet, CSV or JSON Lines.")
    expected = source.encoding or "the encoding that was detected for the file"
    return DataError(
        f"{source.name}, line {line}: its bytes are not valid in {expected}.",
        "Name the right encoding with --encoding, or save the whole file as UTF-8.",
    )
