"""How alike two texts are in wording: the cosine of their character 4-grams, weighed by TF-IDF."""

import re
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from vaeclip.copies.multimap import ranks_in_runs
from vaeclip.copies.vectors import Bonus
from vaeclip.features.ngrams import count_ngrams

_BITS = 20
_UNSEEN_TEXTS = 100  # are added to the count of texts, so that a handful cannot make their own n-grams look common
_POSTINGS_A_POST = 1500
_RARE_WORDING_WEIGHT = 6  # against a bonus. It is high, since the rarest n-grams give only a part of the cosine.
_INSIDE_A_HASHTAG = re.compile(r"(?<=[a-z])(?=[A-Z0-9])")
_NOT_A_WORD = re.compile(r"[\W_]+")
_IDEOGRAPH = re.compile("[\u3040-\u30ff\u3400-\u9fff]")


def count_wording(texts: Sequence[str]) -> csr_array:
    return count_ngrams([_spaced(text) for text in texts], range(4, 5), _BITS)


def _spaced(text: str) -> str:
    """Lower-case words between single spaces. A 4-gram of Chinese or Japanese then spans two characters."""
    if not text.isascii():
        text = _IDEOGRAPH.sub(r" \g<0> ", text)
    return _NOT_A_WORD.sub(" ", f" {_INSIDE_A_HASHTAG.sub(' ', text)} ").casefold()


class Rarity:
    """The inverse document frequency of each n-gram among some texts."""

    def __init__(self, counts: csr_array) -> None:
        texts = np.count_nonzero(np.diff(counts.indptr))
        texts_with = np.bincount(counts.indices, minlength=counts.shape[1])
        self.weights = (np.log((texts + _UNSEEN_TEXTS) / (texts_with + 1)) + 1).astype(np.float32)

    def unit_rows(self, counts: csr_array) -> csr_array:
        weighed = csr_array((counts.data * self.weights[counts.indices], counts.indices, counts.indptr), counts.shape)
        weighed.data /= np.repeat(np.sqrt(weighed.power(2).sum(1)), np.diff(counts.indptr))
        return weighed


class WordingIndex:
    """An inverted index. A text is looked up by its rarest n-grams alone, so its cost does not grow with the index."""

    def __init__(self, wording: csr_array, rows: np.ndarray) -> None:
        self.rows = rows
        self.postings = wording[rows].T.tocsr()
        self.lengths = np.diff(self.postings.indptr)

    def nearest(self, queries: csr_array, k: int, bonus: Bonus | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a query's position and a row, with at most `k` for each query."""
        found = self._rarest(queries) @ self.postings
        positions = _row_of_each_entry(found)
        scores = found.data.astype(np.float64)
        if bonus:
            scores += bonus(positions, self.rows[found.indices]) / _RARE_WORDING_WEIGHT
        best_first = np.argsort(positions - scores / 2)  # a score is under 2, so each query's stay together
        best = best_first[ranks_in_runs(positions) < k]
        return positions[best], self.rows[found.indices[best]]

    def _rarest(self, queries: csr_array) -> csr_array:
        positions, lengths = _row_of_each_entry(queries), self.lengths[queries.indices]
        rarest_first = np.argsort(positions * (len(self.rows) + 1) + lengths, stable=True)
        spent = np.concatenate([[0], np.cumsum(lengths[rarest_first])])
        kept = rarest_first[spent[1:] - spent[queries.indptr[positions]] <= _POSTINGS_A_POST]
        return csr_array((queries.data[kept], (positions[kept].astype(np.int32), queries.indices[kept])), queries.shape)


def wording_cosines(first: csr_array, second: csr_array, first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
    return first[first_rows].multiply(second[second_rows]).sum(1)


def _row_of_each_entry(matrix: csr_array) -> np.ndarray:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
