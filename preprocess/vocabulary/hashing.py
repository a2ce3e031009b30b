"""Hashes that are the same on every machine and in every release."""

import numpy as np
import pyarrow as pa

from ctrforge.jit.decorators import inline, serial
from preprocess.vocabulary.string_index import parts_of


@inline
def _rotated(bits: np.uint32, count: int) -> np.uint32:
    return np.uint32(np.uint32(bits << np.uint32(count)) | (bits >> np.uint32(32 - count)))


@inline
def _scrambled(word: np.uint32) -> np.uint32:
    return np.uint32(_rotated(np.uint32(word * np.uint32(0xCC9E2D51)), 15) * np.uint32(0x1B873593))


@serial
def _murmur(offsets: np.ndarray, data: np.ndarray, hashes: np.ndarray) -> None:
    for i in range(len(hashes)):
        bits, word, length = np.uint32(0), np.uint32(0), offsets[i + 1] - offsets[i]
        for j in range(length):
            word = np.uint32(word | np.uint32(np.uint32(data[offsets[i] + j]) << np.uint32(8 * (j % 4))))
            if j % 4 == 3:
                bits = np.uint32(
                    _rotated(np.uint32(bits ^ _scrambled(word)), 13) * np.uint32(5) + np.uint32(0xE6546B64)
                )
                word = np.uint32(0)
        bits = np.uint32(bits ^ _scrambled(word) ^ np.uint32(length))
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
        hashes[i] = bits ^ (bits >> np.uint32(16))


def text_hashes(text: pa.Array) -> np.ndarray:
    """MurmurHash3 (x86, 32 bits, seed 0) of the UTF-8 bytes, unsigned. A missing value is the empty text."""
    hashes = np.empty(len(text), np.int64)
    if len(text):
        _murmur(*parts_of(text.fill_null("")), hashes)
    return hashes


def uniform_by_row(first: int, count: int, seed: int) -> np.ndarray:
    """A uniform number for each position, whichever block it is in."""
    generator = np.random.PCG64([seed, 0x73706C74])
    return np.random.Generator(generator.advance(first)).random(count)
