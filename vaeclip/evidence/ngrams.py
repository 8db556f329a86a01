"""Hashed character n-grams of the raw text, which keep the capitals and punctuation that an embedding loses."""

import re
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, vstack

BITS = 18
BUCKETS = 2**BITS
LONGEST = 3
_LINK = re.compile(r"https?://\S+")
_LINK_MARK, _START_MARK, _END_MARK = "\1", "\2", "\3"
_MULTIPLIER = np.uint32(2654435761)  # Knuth's, for multiplicative hashing
_TEXTS_AT_ONCE = 1024  # a text's number and a bucket must fit 32 bits together


def count_ngrams(texts: Sequence[str | None]) -> csr_array:
    """[N, BUCKETS]: 1 + log(count) for each n-gram of each text. A link counts as one character."""
    if not texts:
        return csr_array((0, BUCKETS), dtype=np.float32)
    starts = range(0, len(texts), _TEXTS_AT_ONCE)
    return vstack([_count_block(texts[start : start + _TEXTS_AT_ONCE]) for start in starts], format="csr")


def _count_block(texts: Sequence[str | None]) -> csr_array:
    cells = np.sort(_cells_of_ngrams(texts))
    run_starts = np.flatnonzero(np.diff(cells, prepend=~cells[:1]) != 0)  # of each run of equal cells
    distinct = cells[run_starts]
    counts = np.diff(run_starts, append=len(cells)).astype(np.float32)
    buckets = (distinct & (BUCKETS - 1)).view(np.int32)
    row_starts = np.searchsorted(distinct, np.arange(len(texts) + 1, dtype=np.uint32) << BITS).astype(np.int32)
    return csr_array((1 + np.log(counts), buckets, row_starts), (len(texts), BUCKETS))


def _cells_of_ngrams(texts: Sequence[str | None]) -> np.ndarray:
    """One uint32 for each n-gram, with its text's number in the high bits and its bucket in the low ones.

    The texts are joined, so that NumPy hashes all n-grams of one length in a single pass.
    """
    framed = [f"{_START_MARK}{_LINK.sub(_LINK_MARK, text)}{_END_MARK}" if text else "" for text in texts]
    characters = np.frombuffer("".join(framed).encode("utf-32-le"), dtype=np.uint32)
    text_bits = np.repeat(np.arange(len(texts), dtype=np.uint32) << BITS, [len(text) for text in framed])
    hashes, cells = np.zeros_like(characters), []
    for offset in range(LONGEST):
        # The hash of the n-gram at each position takes in one more character.
        count = max(len(characters) - offset, 0)
        hashes = ((hashes ^ (hashes >> 15))[:count] + characters[offset:] + 1) * _MULTIPLIER
        is_within_one_text = text_bits[:count] == text_bits[offset:]
        cells.append((text_bits[:count] | (hashes >> (32 - BITS)))[is_within_one_text])
    return np.concatenate(cells)
