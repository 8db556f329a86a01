"""For each post, the few known items that are worth judging: the nearest by image, by meaning and by wording."""

import numpy as np

from vaeclip.copies.claims import date_bonus
from vaeclip.copies.items import IMAGE, Items
from vaeclip.copies.lookup import MOST_ITEMS_A_KEY
from vaeclip.copies.matching import Candidates, Judge, Prepared
from vaeclip.copies.multimap import Keyed, Multimap
from vaeclip.copies.vectors import Bonus, VectorIndex
from vaeclip.copies.wording import WordingIndex

_BY_IMAGE, _BY_MEANING, _BY_WORDING = 6, 12, 12


class CandidateIndex:
    def __init__(self, judge: Judge, rows: np.ndarray) -> None:
        """Only these `rows` of the judge's known items can be found."""
        self.judge, known = judge, judge.known
        self.by_vector = {}
        for name, vectors in judge.prepared.vectors.items():
            content = known.fingerprints.images if name == IMAGE else known.content_of_texts
            repeats = _Repeats(content, rows[known.has_vector[name][rows]], known.labels)
            self.by_vector[name] = VectorIndex(vectors, repeats.firsts), repeats
        repeats = _Repeats(known.content_of_texts, rows, known.labels)
        self.by_wording = WordingIndex(judge.prepared.wording, repeats.firsts), repeats

    def find(self, prepared: Prepared) -> list[Candidates]:
        posts, wording, vectors = prepared
        by_wording, repeats = self.by_wording
        found = [repeats.expand(*by_wording.nearest(wording, _BY_WORDING, self._by_date(posts, slice(None))))]
        for name, (index, repeats) in self.by_vector.items():
            rows = np.flatnonzero(posts.has_vector[name])
            most, bonus = (_BY_IMAGE, None) if name == IMAGE else (_BY_MEANING, self._by_date(posts, rows))
            positions, items = index.nearest(vectors[name][rows], most, bonus)
            found.append(repeats.expand(rows[positions], items))
        return found

    def _by_date(self, posts: Items, rows: np.ndarray | slice) -> Bonus | None:
        """A claim's score gains by its date. Unless candidates do too, those that would gain most are never judged."""
        if not self.judge.has_times or np.isnan(times := posts.times[rows]).all():
            return None
        return lambda positions, items: date_bonus(np.abs(times[positions] - self.judge.known.times[items]))


class _Repeats:
    """An image or a text is indexed once, or a viral one would fill every list of candidates."""

    def __init__(self, content: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> None:
        self.content = content
        self.firsts = np.sort(rows[np.unique(content[rows], return_index=True)[1]])
        self.items = Multimap(Keyed(rows, content[rows]), labels, MOST_ITEMS_A_KEY)

    def expand(self, posts: np.ndarray, firsts: np.ndarray) -> Candidates:
        return self.items.find(Keyed(posts, self.content[firsts]))
