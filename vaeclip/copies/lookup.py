"""Find the known items that posts are copies of, from fingerprints alone. It costs a few microseconds a post."""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.copies.multimap import Keyed, Multimap
from vaeclip.copies.relations import Likeness, relation_of
from vaeclip.features.fingerprints import MIN_HASHES, SIGN_BITS
from vaeclip.hashing import hash63
from vaeclip.store.columns import binary_matrix, present

# Two images are nearly the same if both their perceptual hashes and their embeddings are this close.
_PHASH_RADIUS = 4  # bits
_IMAGE_RADIUS = 0.12 * SIGN_BITS  # a cosine of about .93
_SAME_PIXELS_RADIUS = 0.02 * SIGN_BITS  # a cosine of .998: the picture has only been saved again, or decoded
_TEXT_OVERLAP = 0.7
MOST_ITEMS_A_KEY = 5  # of each label
# Near-copies are likely to agree on a whole band of their fingerprints, and so each band is a key.
_PHASH_BANDS, _PHASH_BAND_BITS = 3, 21
_IMAGE_BANDS = 4  # of 32 sign bits
_TEXT_BANDS = 8  # of four min-hashes
_ODD = np.uint64(0x9E3779B97F4A7C15)
_GENERIC_WORDS = re.compile(
    r"im(a?ge?)?s?|photos?|pic(ture)?s?|videos?|media|files?|dscn?|posts?|screen.?shot|thumb(nail)?|default|original"
    r"|placeholder|missing|deleted|removed|unknown|(un)?available|found|error|large|small|medium|train|test"
)


class Pairs(NamedTuple):
    """Each array has one entry a pair of a post and a known item."""

    posts: np.ndarray
    items: np.ndarray
    image: np.ndarray  # `Likeness`
    text: np.ndarray
    is_long: np.ndarray  # whether the post's text is long enough to say something by itself
    shares_file: np.ndarray  # whether they have an image with the very same bytes

    @property
    def relations(self) -> np.ndarray:
        return relation_of(self.image, self.text, self.is_long)


class Fingerprints:
    """The `LOOKUP_COLUMNS` of some posts as arrays. A hash of 0 stands for something that a post lacks."""

    def __init__(self, posts: pa.Table) -> None:
        self.size = len(posts)
        self.files = _keyed_texts(posts["image_hashes"])
        names = _keyed_texts(posts["missing_images"])
        is_telling = np.array(list(map(_is_telling, pc.list_flatten(posts["missing_images"]).to_pylist())), bool)
        self.names = Keyed(names.rows[is_telling], names.keys[is_telling])
        self.images = np.zeros(self.size, np.uint64)  # one hash of them all, in any order
        for keyed in (self.files, names):
            np.add.at(self.images, keyed.rows, keyed.keys)
        # An image that is missing, and has a name such as 1.jpg, could be any picture.
        self.has_unknown_image = np.isin(np.arange(self.size), names.rows[~is_telling])
        self.image_counts = np.bincount(np.concatenate([self.files.rows, names.rows]), minlength=self.size)

        phashes = posts["image_phashes"]
        self.phashes = Keyed(pc.list_parent_indices(phashes).to_numpy(), _unsigned(pc.list_flatten(phashes)))
        self.first_phash = np.zeros(self.size, np.uint64)
        self.first_phash[self.phashes.rows[::-1]] = self.phashes.keys[::-1]
        self.has_image, self.image_bits = _dense(posts["image_bits"], np.uint64)

        self.text = _hashes(posts["text_hash"].to_pylist())
        self.wording = _unsigned(posts["wording_hash"].fill_null(0))
        self.is_long, self.min_hashes = _dense(posts["min_hashes"], np.uint16)

    def keys(self) -> Keyed:
        """Two posts that are copies in any way are all but certain to share one of these."""

        def of(mask: np.ndarray, keys: np.ndarray) -> Keyed:
            return Keyed(np.flatnonzero(mask), keys[mask].astype(np.uint64))

        has_any = (self.images != 0) | (self.text != 0)
        band_mask = np.uint64(2**_PHASH_BAND_BITS - 1)
        phash_bands = (self.phashes.keys >> np.uint64(band * _PHASH_BAND_BITS) for band in range(_PHASH_BANDS))
        kinds = [
            of(has_any, self.images * _ODD + self.text),
            of(has_any, self.images * _ODD + self.wording),
            of(self.is_long, self.wording),
            self.files,
            self.names,
            *(Keyed(self.phashes.rows, band & band_mask) for band in phash_bands),
            *(of(self.has_image, band) for band in self.image_bits.view(np.uint32).T[:_IMAGE_BANDS]),
            *(of(self.is_long, band) for band in self.min_hashes.view(np.uint64).T[:_TEXT_BANDS]),
        ]
        # Keys of different kinds must not meet.
        keys = [keyed.keys * _ODD + np.uint64(number) for number, keyed in enumerate(kinds)]
        return Keyed(np.concatenate([keyed.rows for keyed in kinds]), np.concatenate(keys))


class FingerprintIndex:
    def __init__(self, items: Fingerprints, labels: np.ndarray) -> None:
        """`labels` are any numbers. Of many copies, a few with each label are found, so that conflicts show."""
        self.items = items
        self.by_key, self.by_file, self.by_name = (
            Multimap(keyed, labels, MOST_ITEMS_A_KEY)
            for keyed in (self.items.keys(), self.items.files, self.items.names)
        )

    def compare(self, posts: Fingerprints, also: Iterable[tuple[np.ndarray, np.ndarray]] = ()) -> Pairs:
        """The pairs that share a key, and those in `also`. They are sorted by post, and many are no copies."""
        items = self.items
        numbers = np.unique(np.concatenate([self.numbers(*pairs) for pairs in (self.by_key.find(posts.keys()), *also)]))
        post, item = np.divmod(numbers, max(items.size, 1))

        shares_file = np.isin(numbers, self.numbers(*self.by_file.find(posts.files)))
        shares_name = np.isin(numbers, self.numbers(*self.by_name.find(posts.names)))
        has_same_images = (posts.images[post] == items.images[item]) & ~posts.has_unknown_image[post]
        image_distance = np.bitwise_count(posts.image_bits[post] ^ items.image_bits[item]).sum(1)
        looks_the_same = (
            posts.has_image[post]
            & (posts.image_counts[post] == items.image_counts[item])
            & (np.bitwise_count(posts.first_phash[post] ^ items.first_phash[item]) <= _PHASH_RADIUS)
            & (image_distance <= _IMAGE_RADIUS)
        )
        has_same_text = (posts.text[post] == items.text[item]) & (posts.text[post] != 0)
        # Equal names and equal texts together are no accident, however plain the names are.
        has_same_images |= (posts.images[post] == items.images[item]) & has_same_text
        image = _first_that_holds(
            BOTH_LACK=(posts.images[post] == 0) & (items.images[item] == 0),
            SAME=has_same_images | (looks_the_same & (image_distance <= _SAME_PIXELS_RADIUS)),
            NEARLY=looks_the_same,
            PARTLY=shares_file | shares_name,
        )

        overlap = np.count_nonzero(posts.min_hashes[post] == items.min_hashes[item], axis=1) / MIN_HASHES
        text = _first_that_holds(
            BOTH_LACK=(posts.text[post] == 0) & (items.text[item] == 0),
            SAME=has_same_text,
            NEARLY=(posts.wording[post] == items.wording[item]) & (posts.wording[post] != 0),
            PARTLY=posts.is_long[post] & items.is_long[item] & (overlap >= _TEXT_OVERLAP),
        )
        shares_file |= has_same_images & posts.has_image[post]
        return Pairs(post, item, image, text, posts.is_long[post], shares_file)

    def numbers(self, posts: np.ndarray, items: np.ndarray) -> np.ndarray:
        """One number a pair."""
        return posts.astype(np.int64) * self.items.size + items


def _first_that_holds(**conditions: np.ndarray) -> np.ndarray:
    return np.select(list(conditions.values()), [Likeness[name] for name in conditions], Likeness.NONE).astype(np.int8)


def _is_telling(name: str) -> bool:
    """Whether two posts that name this missing image or video mean the same one."""
    stem = posixpath.splitext(posixpath.basename(name))[0].casefold()
    rest = re.sub(r"[\W_]", "", _GENERIC_WORDS.sub("", stem))
    return len(rest) >= 12 or (len(rest) >= 5 and sum(map(str.isalpha, rest)) >= 3)


def _hashes(texts: list[str | None]) -> np.ndarray:
    return np.array([hash63(text) if text else 0 for text in texts], np.uint64)


def _keyed_texts(lists: pa.ChunkedArray) -> Keyed:
    return Keyed(pc.list_parent_indices(lists).to_numpy(), _hashes(pc.list_flatten(lists).to_pylist()))


def _unsigned(column: pa.ChunkedArray) -> np.ndarray:
    return column.to_numpy().view(np.uint64)


def _dense(column: pa.ChunkedArray, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """Which rows have a value, and a matrix with zeros for the others."""
    rows, values = binary_matrix(column, dtype)
    matrix = np.zeros((len(column), values.shape[1]), values.dtype)
    matrix[rows] = values
    return present(column), matrix
