"""Hashes and per-row random numbers that are the same on every machine and in every release."""

import numpy as np
import pyarrow as pa

from ctrforge.jit.decorators import inline, serial
from preprocess.vocabulary.string_index import string_buffers


@inline
def _rotate_left(bits: np.uint32, count: int) -> np.uint32:
    return np.uint32(np.uint32(bits << np.uint32(count)) | (bits >> np.uint32(32 - count)))


@inline
def _mix_word(word: np.uint32) -> np.uint32:
    """MurmurHash3's mixing of one four-byte word."""
    return np.uint32(_rotate_left(np.uint32(word * np.uint32(0xCC9E2D51)), 15) * np.uint32(0x1B873593))


@inline
def murmur3(data: np.ndarray, start: int, length: int) -> np.uint32:
    """The 32-bit MurmurHash3 of `length` bytes of `data`. Only a kernel can call it."""
    bits, word = np.uint32(0), np.uint32(0)
    for j in range(length):
        word = np.uint32(word | np.uint32(np.uint32(data[start + j]) << np.uint32(8 * (j % 4))))
        if j % 4 == 3:
            bits = np.uint32(
                _rotate_left(np.uint32(bits ^ _mix_word(word)), 13) * np.uint32(5) + np.uint32(0xE6546B64)
            )
            word = np.uint32(0)
    bits = np.uint32(bits ^ _mix_word(word) ^ np.uint32(length))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@serial
def _hash_each(offsets: np.ndarray, data: np.ndarray, hashes: np.ndarray) -> None:
    for i in range(len(hashes)):
        hashes[i] = murmur3(data, offsets[i], offsets[i + 1] - offsets[i])


def text_hashes(text: pa.Array) -> np.ndarray:
    """Each string's unsigned MurmurHash3 (x86, 32 bits, seed 0). A null is hashed as the empty string."""
    hashes = np.empty(len(text), np.int64)
    if len(text):
        _hash_each(*string_buffers(text.fill_null("")), hashes)
    return hashes


def uniform_by_row(first: int, count: int, seed: int) -> np.ndarray:
    """Uniform random numbers for the `count` rows that start at row `first`.

    A row's number depends only on its position and the seed, and not on how rows are cut into blocks.
    """
    generator = np.random.PCG64([seed, 0x73706C74])
    return np.random.Generator(generator.advance(first)).random(count)
