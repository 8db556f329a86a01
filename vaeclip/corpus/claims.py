"""Which loose matches of a name to an image file are ambiguous, judging by the whole corpus.

Each match is a claim on a file. Where different names claim one file, at most one of them is its picture. So a loose
claim stands only if it fits the file better than every other name does.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vaeclip.hashing import hash63

CERTAIN = 2**31  # the rank of a claim that no other can beat
_FILE, _NAME, _RANK = range(3)  # the columns of an array of claims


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

    def loose_claims(table: str) -> np.ndarray:
        claims = read(table)
        return _distinct(claims[claims[:, _RANK] < CERTAIN])

    loose = {table: loose_claims(table) for table in tables}
    files = np.unique(np.concatenate([claims[:, _FILE] for claims in loose.values()]))
    rivals = _distinct(np.concatenate([_distinct(_on_files(read(table), files)) for table in tables]))

    # Sorted by file with the best claim first, a claim stands if it leads its file and the next one is worse.
    rivals = rivals[np.lexsort((-rivals[:, _RANK], rivals[:, _FILE]))]
    same_file = rivals[1:, _FILE] == rivals[:-1, _FILE]
    same_rank = rivals[1:, _RANK] == rivals[:-1, _RANK]
    is_beaten = np.r_[False, same_file]
    is_tied = np.r_[same_file & same_rank, False]
    losing = rivals[(is_beaten | is_tied) & (rivals[:, _RANK] < CERTAIN)]

    disputed_files = np.unique(losing[:, _FILE])
    rejected = frozenset(map(Claim._make, losing.tolist()))
    by_table = {
        table: rejected.intersection(map(Claim._make, _on_files(claims, disputed_files).tolist()))
        for table, claims in loose.items()
    }
    return {table: claims for table, claims in by_table.items() if claims}


def _distinct(claims: np.ndarray) -> np.ndarray:
    return np.unique(claims, axis=0)


def _on_files(claims: np.ndarray, files: np.ndarray) -> np.ndarray:
    """The claims on any of `files`, which ascend."""
    claimed = claims[:, _FILE]
    return claims[np.searchsorted(files, claimed, "right") > np.searchsorted(files, claimed, "left")]
