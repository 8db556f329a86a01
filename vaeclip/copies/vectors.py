"""The nearest of a fixed set of unit vectors, for any number of queries."""

import math
from collections.abc import Callable

import faiss
import numpy as np

# Queries' positions and rows of an index -> what each such pair gains over its cosine.
Bonus = Callable[[np.ndarray, np.ndarray], np.ndarray]

EXACT_UP_TO = 20_000
_LISTS_A_ROOT = 3  # an inverted index has this many lists for each square root of its size
_PROBED_LISTS = 64
_SHORTLIST = 32  # found by their 4-bit codes, and then put in order by their true cosines
_REACHED_BY_A_BONUS = 256  # only this many of the nearest can be lifted by one
_ROWS_AT_ONCE = 8192


class VectorIndex:
    def __init__(self, vectors: np.ndarray, rows: np.ndarray) -> None:
        """Only these `rows` of `vectors` can be found."""
        self.vectors, self.rows, width = vectors, rows, vectors.shape[1]
        self.is_exact = len(rows) <= EXACT_UP_TO
        self.index = faiss.IndexFlatL2(width)
        if not self.is_exact:
            lists = int(_LISTS_A_ROOT * len(rows) ** 0.5)
            self.index = faiss.index_factory(width, f"IVF{lists},PQ{width // math.gcd(width, 4)}x4fs")
            self.index.nprobe = _PROBED_LISTS
            self.index.cp.min_points_per_centroid = 1
            self.index.train(vectors[rows[:: max(1, len(rows) // (30 * lists))]])
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            self.index.add(vectors[rows[start : start + _ROWS_AT_ONCE]])

    def nearest(self, queries: np.ndarray, k: int, bonus: Bonus | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a query's position and a row, with at most `k` for each query."""
        if not len(self.rows):
            return self.rows, self.rows
        shortlist = k if self.is_exact else _SHORTLIST
        distances, found = self.index.search(queries, _REACHED_BY_A_BONUS if bonus else shortlist)
        positions = np.arange(len(queries))[:, None]

        def best(cosines: np.ndarray, found: np.ndarray, most: int) -> np.ndarray:
            scores = cosines + bonus(positions, self.rows[found]) if bonus else cosines
            order = np.argsort(np.where(found < 0, np.inf, -scores), axis=1)  # faiss fills up with -1
            return np.take_along_axis(found, order[:, :most], axis=1)

        found = best(1 - distances / 2, found, shortlist)
        if not self.is_exact:
            cosines = pair_cosines(queries, self.vectors, positions.repeat(shortlist), self.rows[found.ravel()])
            found = best(cosines.reshape(found.shape), found, k)
        return np.nonzero(found >= 0)[0], self.rows[found[found >= 0]]


def pair_cosines(first: np.ndarray, second: np.ndarray, first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
    """One cosine for each pair of rows of two matrices. faiss takes bare pointers, and copies no row."""
    first, second = (np.ascontiguousarray(vectors, np.float32) for vectors in (first, second))
    first_rows, second_rows = (np.ascontiguousarray(rows, np.int64) for rows in (first_rows, second_rows))
    cosines = np.empty(len(first_rows), np.float32)
    pointers = map(faiss.swig_ptr, (first, first_rows, second, second_rows, cosines))
    faiss.pairwise_indexed_inner_product(first.shape[1], len(cosines), *pointers)
    return cosines


def as_float32(vectors: np.ndarray) -> np.ndarray:
    """Of a float16 matrix. faiss converts several times as fast as NumPy does."""
    return faiss.ScalarQuantizer(vectors.shape[1], faiss.ScalarQuantizer.QT_fp16).decode(vectors.view(np.uint8))
