"""Which loose matches of a name to an image file are ambiguous, judging by the whole corpus.

Each match is a claim on a file. Where different names claim one file, at most one of them is its picture. So a loose
claim stands only if it fits the file better than every other name does.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vaeclip.storage import hash63

CERTAIN = 2**31  # the rank of a claim that no other can unseat


class Claim(NamedTuple):
    file: int  # a hash of its reference
    name: int  # a hash of what the table called it, or 0 if the claim is certain
    rank: int  # higher for a better fit

    @classmethod
    def of(cls, reference: str, name: str = "", rank: int = CERTAIN) -> "Claim":
        return cls(hash63(reference), hash63(name) if name else 0, rank)


def rejected_claims(tables: Sequence[str], claims_of: Callable[[str], bytes]) -> dict[str, frozenset[Claim]]:
    """The claims that do not stand, for each table that has any. Only the loosely claimed files are held in memory."""

    def read(table: str) -> np.ndarray:
        return np.frombuffer(claims_of(table), np.int64).reshape(-1, len(Claim._fields))

    loose = {table: _distinct(claims[claims[:, 2] < CERTAIN]) for table in tables for claims in [read(table)]}
    files = np.unique(np.concatenate([claims[:, 0] for claims in loose.values()]))
    rivals = _distinct(np.concatenate([_distinct(c[_among(c[:, 0], files)]) for c in map(read, tables)]))

    # Sorted by file with the best claim first, a claim stands if it leads its file and the next one is worse.
    rivals = rivals[np.lexsort((-rivals[:, 2], rivals[:, 0]))]
    same_file = rivals[1:, 0] == rivals[:-1, 0]
    follows = np.r_[False, same_file]
    is_tied = np.r_[same_file & (rivals[1:, 2] == rivals[:-1, 2]), False]
    rejected = rivals[(follows | is_tied) & (rivals[:, 2] < CERTAIN)]

    disputed, losers = np.unique(rejected[:, 0]), set(map(tuple, rejected.tolist()))
    found = {
        table: frozenset(Claim(*row) for row in claims[_among(claims[:, 0], disputed)].tolist() if tuple(row) in losers)
        for table, claims in loose.items()
    }
    return {table: claims for table, claims in found.items() if claims}


def _distinct(claims: np.ndarray) -> np.ndarray:
    return np.unique(claims, axis=0)


def _among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    return np.searchsorted(ascending, values, "right") > np.searchsorted(ascending, values, "left")
