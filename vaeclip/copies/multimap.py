"""A map from 64-bit keys to a few items each, in two sorted arrays."""

from typing import NamedTuple

import numpy as np


class Keyed(NamedTuple):
    """Each array has one entry a key. A row may have any number of keys."""

    rows: np.ndarray
    keys: np.ndarray  # uint64


class Multimap:
    def __init__(self, keyed: Keyed, labels: np.ndarray, most: int) -> None:
        """Under each key, it keeps only the first `most` rows that have each label. A viral post has thousands."""
        order = np.lexsort((keyed.rows, labels[keyed.rows], keyed.keys))
        rows, keys = keyed.rows[order], keyed.keys[order]
        kept = np.ones(len(rows), dtype=bool)
        kept[most:] = (keys[most:] != keys[:-most]) | (labels[rows[most:]] != labels[rows[:-most]])
        self.rows, self.keys = rows[kept].astype(np.int32), keys[kept]

    def find(self, keyed: Keyed) -> tuple[np.ndarray, np.ndarray]:
        """The rows of `keyed` and the rows here that share a key, as two arrays of the same length."""
        order = np.argsort(keyed.keys)  # ascending keys are found several times as fast
        rows, keys = keyed.rows[order], keyed.keys[order]
        starts = np.searchsorted(self.keys, keys, "left")
        counts = np.searchsorted(self.keys, keys, "right") - starts
        return np.repeat(rows, counts), self.rows[np.repeat(starts, counts) + ranks_within(counts)]


def ranks_within(counts: np.ndarray) -> np.ndarray:
    """0 to count - 1 for each count in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def ranks_in_runs(groups: np.ndarray) -> np.ndarray:
    """The position of each value among its equal neighbours: [7, 7, 9, 9, 9] gives [0, 1, 0, 1, 2]."""
    is_start = np.ones(len(groups), dtype=bool)
    is_start[1:] = groups[1:] != groups[:-1]
    return ranks_within(np.diff(np.flatnonzero(is_start), append=len(groups)))
