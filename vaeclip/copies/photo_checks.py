"""Read the pictures of candidate pairs from their corpora, and compare them."""

import enum
import itertools
import threading
from collections import Counter, OrderedDict
from contextlib import suppress

import numpy as np

from vaeclip.copies.items import Items
from vaeclip.copies.multimap import ranks_in_runs
from vaeclip.copies.photos import Photo, is_copy
from vaeclip.corpus.images import fetch
from vaeclip.errors import VaeclipError
from vaeclip.features.decode import UnusableImage
from vaeclip.store.columns import content_hash
from vaeclip.threads import map_in_order

_MOST_PHOTOS_A_POST = 4
_POSTS_AT_ONCE = 32
_REMEMBERED_PHOTOS = 400  # of about .4 MB each
_REMEMBERED_PAIRS = 100_000


class Check(enum.IntEnum):
    """What is known of a pair's pictures."""

    NOT_MADE = 0
    UNREADABLE = 1
    DIFFERENT = 2
    COPY = 3


class PhotoChecker:
    """Several threads may call it at once. It gives up on a post once `patience` of its candidates are no copies."""

    def __init__(self, known: Items, patience: int) -> None:
        self.known, self.patience = known, patience
        self.photos: OrderedDict[int, list[Photo]] = OrderedDict()  # by the hash of an item's images
        self.checks: dict[tuple[int, int], Check] = {}  # by two such hashes, since a viral photo comes again and again
        self.lock = threading.Lock()

    def __call__(self, posts: Items, post_rows: np.ndarray, item_rows: np.ndarray, threads: int) -> np.ndarray:
        """The `Check` of each pair. They are sorted by post, with a post's likeliest candidates first."""
        checks = np.zeros(len(post_rows), np.int8)
        starts = np.flatnonzero(ranks_in_runs(post_rows) == 0)
        for start, stop in itertools.pairwise([*starts[::_POSTS_AT_ONCE], len(post_rows)]):
            checks[start:stop] = self._check_some(posts, post_rows[start:stop], item_rows[start:stop], threads)
        return checks

    def _check_some(self, posts: Items, post_rows: np.ndarray, item_rows: np.ndarray, threads: int) -> list[Check]:
        """Each round takes the next candidates of all these posts, so that their files are fetched together."""
        pairs = list(
            zip(posts.fingerprints.images[post_rows].tolist(), self.known.fingerprints.images[item_rows].tolist())
        )
        checks: dict[tuple[int, int], Check] = {}
        theirs: dict[int, list[Photo]] = {}
        failures = Counter[int]()
        ranks = ranks_in_runs(post_rows)
        for rank in range(ranks.max() + 1):
            positions = [at for at in np.flatnonzero(ranks == rank) if failures[post_rows[at]] < self.patience]
            if not positions:
                break
            fresh = [at for at in positions if rank == 0 or pairs[at] != pairs[at - 1]]  # else the same files again
            checks |= {pairs[at]: check for at in fresh if (check := self.checks.get(pairs[at]))}
            to_do = {pairs[at]: at for at in fresh if pairs[at] not in checks}
            theirs |= _load(posts, {own: post_rows[at] for (own, _), at in to_do.items() if own not in theirs}, threads)
            ours = self._known_photos(
                {other: item_rows[at] for (own, other), at in to_do.items() if theirs[own]}, threads
            )
            sides = {(own, other): (theirs[own], ours[other]) for own, other in to_do if theirs[own] and ours[other]}
            checks |= dict.fromkeys(to_do, Check.UNREADABLE)
            checks |= zip(sides, map_in_order(_compare, list(sides.values()), threads))
            failures.update(post_rows[at] for at in fresh if checks[pairs[at]] != Check.COPY)
        with self.lock:
            self.checks = self.checks if len(self.checks) < _REMEMBERED_PAIRS else {}
            self.checks.update({pair: check for pair, check in checks.items() if check != Check.UNREADABLE})
        return [checks.get(pair, Check.NOT_MADE) for pair in pairs]

    def _known_photos(self, rows: dict[int, int], threads: int) -> dict[int, list[Photo]]:
        with self.lock:
            found = {key: self.photos.pop(key) for key in rows if key in self.photos}
        found |= _load(self.known, {key: row for key, row in rows.items() if key not in found}, threads)
        with self.lock:
            self.photos.update({key: photos for key, photos in found.items() if photos})
            while len(self.photos) > _REMEMBERED_PHOTOS:
                self.photos.popitem(last=False)
        return found


def _compare(sides: tuple[list[Photo], list[Photo]]) -> Check:
    return Check.COPY if any(itertools.starmap(is_copy, itertools.product(*sides))) else Check.DIFFERENT


def _load(items: Items, rows: dict[int, int], threads: int) -> dict[int, list[Photo]]:
    """The photos of some rows, under the same keys. The corpus may have changed since it was embedded, or have gone."""
    references = {key: items.table["images"][row].as_py()[:_MOST_PHOTOS_A_POST] for key, row in rows.items()}
    hashes = {name: items.table["image_hashes"][row].as_py() for key, row in rows.items() for name in references[key]}

    def load(fetched: tuple[str, bytes | None]) -> tuple[str, Photo | None]:
        name, content = fetched
        with suppress(UnusableImage):
            if content and content_hash(content) in hashes[name]:
                return name, Photo(content)
        return name, None

    photos: dict[str, Photo | None] = {}
    with suppress(VaeclipError, OSError, KeyError, IndexError):
        photos.update(map_in_order(load, fetch(items.layout.root, hashes), threads))
    return {key: list(filter(None, map(photos.get, names))) for key, names in references.items()}
