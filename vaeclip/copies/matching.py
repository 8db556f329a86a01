"""Judge candidate pairs of posts and known items. `match`, `search` and `score --known` all come through here."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from vaeclip.copies.claims import HIGHEST_SCORE, Claims
from vaeclip.copies.items import IMAGE, Items
from vaeclip.copies.lookup import FingerprintIndex, Pairs
from vaeclip.copies.multimap import ranks_in_runs
from vaeclip.copies.photo_checks import Check, PhotoChecker
from vaeclip.copies.relations import Likeness, Relation
from vaeclip.copies.vectors import pair_cosines
from vaeclip.copies.whitening import Whitening
from vaeclip.copies.wording import Rarity, wording_cosines
from vaeclip.features.sentences import MEANING

Candidates = tuple[np.ndarray, np.ndarray]  # rows of the posts, and rows of the known items

_CHECKED_COSINE = 0.45  # below this, hardly any picture is a copy
_SUGGESTED_COSINE = 0.7
_CLAIM_SCORE_OF_EQUAL_IMAGES = 1.2  # puts suggested images and suggested claims on one scale


class Matches(NamedTuple):
    """Each array has one entry a pair of a post and a known item."""

    posts: np.ndarray
    items: np.ndarray
    relations: np.ndarray  # for a suggestion, the `Relation` that it may have, and `NONE` if it is not worth making
    confirmed: np.ndarray
    scores: np.ndarray  # over .5 if it is confirmed
    unreadable: np.ndarray  # whether its pictures were to be compared, but could not be read

    def take(self, kept: np.ndarray) -> "Matches":
        return Matches(*(values[kept] for values in self))

    def best_of_each_post(self, most: int, labels: np.ndarray) -> "Matches":
        """In order. The best confirmed item with each of the `labels` has a place first, so that conflicts show."""
        found = self.take(self.relations != Relation.NONE)
        found = found.take(np.lexsort((found.items, -found.scores, found.posts)))
        leads_its_label = np.zeros(len(found.posts), dtype=bool)
        leads_its_label[np.unique(found.posts * len(labels) + labels[found.items], return_index=True)[1]] = True
        by_priority = np.lexsort((~(leads_its_label & found.confirmed), found.posts))
        return found.take(np.sort(by_priority[ranks_in_runs(found.posts) < most]))


class Earlier(NamedTuple):
    """What an earlier run found, when there were fewer known items."""

    pairs: Candidates
    checks: np.ndarray
    is_new: np.ndarray  # for each known item


class Prepared(NamedTuple):
    """Posts or known items, with their wording and their images weighed by what is rare among the known items."""

    items: Items
    wording: csr_array
    vectors: dict[str, np.ndarray]  # those of the images are whitened


class Judge:
    def __init__(self, known: Items, patience: int, typical_wording: csr_array | None = None) -> None:
        """N-grams count for more the rarer they are in `typical_wording`, which is by default the known items' own."""
        self.known = known
        counts = known.count_wording()
        self.rarity = Rarity(counts if typical_wording is None else typical_wording)
        self.whitening = None
        if IMAGE in known.vectors:
            distinct = np.unique(known.fingerprints.images, return_index=True)[1]
            self.whitening = Whitening(known.vectors[IMAGE], distinct[known.has_vector[IMAGE][distinct]])
        self.prepared = self.prepare(known, counts)
        self.fingerprints = FingerprintIndex(known.fingerprints, known.labels)
        self.check_photos = PhotoChecker(known, patience)
        self.has_times = not np.isnan(known.times).all()

    def prepare(self, items: Items, counts: csr_array | None = None) -> Prepared:
        """`counts` spares counting their n-grams again."""
        whitened = {IMAGE: self.whitening(items.vectors[IMAGE])} if self.whitening else {}
        wording = self.rarity.unit_rows(items.count_wording() if counts is None else counts)
        return Prepared(items, wording, items.vectors | whitened)

    def __call__(
        self,
        prepared: Prepared,
        candidates: Sequence[Candidates],
        threads: int,
        earlier: Earlier | None = None,
    ) -> Matches:
        """Judge the candidates, and all pairs whose fingerprints are alike."""
        posts = prepared.items
        pairs = self.fingerprints.compare(posts.fingerprints, [*candidates, *([earlier.pairs] if earlier else [])])
        checks = np.zeros(len(pairs.posts), np.int8)
        if earlier:
            numbers = self.fingerprints.numbers
            checks[np.searchsorted(numbers(pairs.posts, pairs.items), numbers(*earlier.pairs))] = earlier.checks
            is_open = earlier.is_new[pairs.items] | (checks != Check.NOT_MADE)
            pairs, checks = Pairs(*(values[is_open] for values in pairs)), checks[is_open]

        cosines = self._cosines(IMAGE, posts, pairs)
        has_pixels = posts.fingerprints.has_image[pairs.posts] & self.known.fingerprints.has_image[pairs.items]
        rests_on_pixels = has_pixels & ~pairs.shares_file
        to_check = np.flatnonzero(rests_on_pixels & (cosines >= _CHECKED_COSINE) & (checks == Check.NOT_MADE))
        to_check = self._likeliest_copies_first(to_check, prepared, pairs)
        checks[to_check] = self.check_photos(posts, pairs.posts[to_check], pairs.items[to_check], threads)
        by_pixels = np.where(checks == Check.COPY, np.maximum(pairs.image, Likeness.PARTLY), Likeness.NONE)
        pairs = pairs._replace(image=np.where(rests_on_pixels, by_pixels, pairs.image))
        return _weigh(pairs, cosines, self._claims(posts, prepared.wording, pairs), checks == Check.UNREADABLE)

    def _likeliest_copies_first(self, positions: np.ndarray, prepared: Prepared, pairs: Pairs) -> np.ndarray:
        """Some positions among the `pairs`, still post by post."""
        if not len(positions):
            return positions
        posts, items = pairs.posts[positions], pairs.items[positions]
        cosines = pair_cosines(prepared.vectors[IMAGE], self.prepared.vectors[IMAGE], posts, items)
        return positions[np.lexsort((-cosines, posts))]

    def _claims(self, posts: Items, wording: csr_array, pairs: Pairs) -> Claims:
        times = posts.times if self.has_times else np.full(len(posts), np.nan)
        return Claims(
            meaning=self._cosines(MEANING, posts, pairs),
            wording=wording_cosines(wording, self.prepared.wording, pairs.posts, pairs.items),
            seconds_apart=np.abs(times[pairs.posts] - self.known.times[pairs.items]),
        )

    def _cosines(self, column: str, posts: Items, pairs: Pairs) -> np.ndarray:
        if column not in posts.vectors:
            return np.zeros(len(pairs.posts), np.float32)
        return pair_cosines(posts.vectors[column], self.known.vectors[column], pairs.posts, pairs.items)


def _weigh(pairs: Pairs, image_cosines: np.ndarray, claims: Claims, unreadable: np.ndarray) -> Matches:
    relations = pairs.relations
    # Without the text encoder, no precision has been measured.
    makes_claim = claims.are_confirmed & (claims.meaning > 0) & pairs.is_long
    relations[makes_claim & (relations == Relation.IMAGE)] = Relation.EDITED
    relations[makes_claim & (relations == Relation.NONE)] = Relation.CLAIM
    confirmed = relations != Relation.NONE

    by_claim = np.where(claims.are_suggested, claims.scores, 0) / HIGHEST_SCORE
    by_image = (
        np.where(image_cosines >= _SUGGESTED_COSINE, image_cosines**2, 0) * _CLAIM_SCORE_OF_EQUAL_IMAGES / HIGHEST_SCORE
    )
    suggested = np.select([by_image > by_claim, by_claim > 0], [Relation.IMAGE, Relation.CLAIM], Relation.NONE)

    # Each relation has its own band of the scores over .5, in which pairs are ordered by their likeness.
    likeness = np.where(relations >= Relation.IMAGE, (image_cosines + by_claim) / 2, by_claim).clip(0, 1)
    in_bands = (relations - Relation.CLAIM + likeness) / Relation.IDENTICAL
    scores = np.where(confirmed, 1 + in_bands, np.maximum(by_claim, by_image).clip(0, 1)) / 2
    relations = np.where(confirmed, relations, suggested)
    return Matches(pairs.posts, pairs.items, relations, confirmed, scores.astype(np.float32), unreadable)
