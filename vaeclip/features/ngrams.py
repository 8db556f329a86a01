"""Hashed character n-grams, counted for many texts at once."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, vstack

_MULTIPLIER = np.uint32(2654435761)  # Knuth's, for multiplicative hashing
_TEXTS_AT_ONCE = 1024  # a text's number and a bucket must fit 32 bits together


def count_ngrams(texts: Sequence[str], lengths: range, bits: int) -> csr_array:
    """[N, 2**bits]: 1 + log(count) for each n-gram of each text that has one of these `lengths`."""
    if not texts:
        return csr_array((0, 2**bits), dtype=np.float32)
    blocks = (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))
    return vstack([_count_block(block, lengths, bits) for block in blocks], format="csr")


def _count_block(texts: Sequence[str], lengths: range, bits: int) -> csr_array:
    cells = np.sort(_cells_of_ngrams(texts, lengths, bits))
    run_starts = np.flatnonzero(np.diff(cells, prepend=~cells[:1]) != 0)  # of each run of equal cells
    distinct = cells[run_starts]
    counts = np.diff(run_starts, append=len(cells)).astype(np.float32)
    buckets = (distinct & (2**bits - 1)).view(np.int32)
    row_starts = np.searchsorted(distinct, np.arange(len(texts) + 1, dtype=np.uint32) << bits).astype(np.int32)
    return csr_array((1 + np.log(counts), buckets, row_starts), (len(texts), 2**bits))


def _cells_of_ngrams(texts: Sequence[str], lengths: range, bits: int) -> np.ndarray:
    """One uint32 for each n-gram, with its text's number in the high bits and its bucket in the low ones.

    The texts are joined, so that NumPy hashes all n-grams of one length in a single pass.
    """
    characters = np.frombuffer("".join(texts).encode("utf-32-le"), dtype=np.uint32)
    text_bits = np.repeat(np.arange(len(texts), dtype=np.uint32) << bits, [len(text) for text in texts])
    hashes, cells = np.zeros_like(characters), []
    for offset in range(max(lengths)):
        # The hash of the n-gram at each position takes in one more character.
        count = max(len(characters) - offset, 0)
        hashes = ((hashes ^ (hashes >> 15))[:count] + characters[offset:] + 1) * _MULTIPLIER
        if offset + 1 in lengths:
            is_within_one_text = text_bits[:count] == text_bits[offset:]
            cells.append((text_bits[:count] | (hashes >> (32 - bits)))[is_within_one_text])
    return np.concatenate(cells)
