"""Hashed character n-grams of the raw text, which keep the capitals and punctuation that an embedding loses."""

import re
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, vstack

BITS = 18
BUCKETS = 2**BITS
LONGEST = 3
READ_CHARACTERS = 2000
_LINK = re.compile(r"https?://\S+")
_BLOCK = 1024  # a text's number and a bucket must fit 32 bits together


def count_ngrams(texts: Sequence[str | None]) -> csr_array:
    """[N, BUCKETS]: 1 + log(count) for each n-gram of each text. A link counts as one character."""
    blocks = [_block(texts[at : at + _BLOCK]) for at in range(0, len(texts), _BLOCK)]
    return vstack(blocks, format="csr") if blocks else csr_array((0, BUCKETS), dtype=np.float32)


def _block(texts: Sequence[str | None]) -> csr_array:
    framed = [f"\2{_LINK.sub(chr(1), text[:READ_CHARACTERS])}\3" if text else "" for text in texts]
    characters = np.frombuffer("".join(framed).encode("utf-32-le"), dtype=np.uint32)
    owner = np.repeat(np.arange(len(texts), dtype=np.uint32) << BITS, [len(text) for text in framed])
    state, keys = np.zeros_like(characters), []
    for n in range(LONGEST):
        state = ((state ^ (state >> 15))[: max(len(characters) - n, 0)] + characters[n:] + 1) * np.uint32(2654435761)
        first = owner[: len(state)]
        keys.append((first | (state >> (32 - BITS)))[first == owner[n:]])
    ordered = np.sort(np.concatenate(keys))
    starts = np.flatnonzero(np.diff(ordered, prepend=~ordered[:1]) != 0)
    distinct = ordered[starts]
    counts = np.diff(starts, append=len(ordered)).astype(np.float32)
    rows = np.searchsorted(distinct, np.arange(len(texts) + 1, dtype=np.uint32) << BITS).astype(np.int32)
    return csr_array((1 + np.log(counts), (distinct & (BUCKETS - 1)).view(np.int32), rows), (len(texts), BUCKETS))
