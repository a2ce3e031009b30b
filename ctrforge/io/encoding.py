"""Chooses the encoding of text whose encoding nobody named."""

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def is_ascii(sample: bytes) -> bool:
    """Whether the bytes are ASCII text, which tells no two encodings apart. UTF-16 has NUL bytes."""
    return sample.isascii() and b"\0" not in sample


def detect_encoding(sample: bytes, fallback: str = "utf-8") -> str:
    """Returns the form of Unicode that the sample is written in, or `fallback` if it is in none."""
    if is_ascii(sample):
        return "utf-8"
    import chardet  # slow to import, and most text is ASCII

    candidates = [*UNICODE, fallback]
    found = chardet.detect(
        sample, max_bytes=len(sample), include_encodings=candidates, no_match_encoding=fallback
    )
    return (found["encoding"] or fallback).lower()
