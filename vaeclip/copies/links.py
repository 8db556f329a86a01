"""Links between posts that are copies or near-copies of each other, judged by their fingerprints."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.copies.identity import value_ids
from vaeclip.copies.neighbours import nearest_codes
from vaeclip.features.fingerprints import MIN_HASHES, SIGN_BITS
from vaeclip.store.columns import binary_matrix

IMAGE_RADIUS = 0.15  # share of sign bits; a cosine of about .89
TEXT_OVERLAP = 0.5
PHASH_RADIUS = 4  # bits
_NEIGHBOURS = 6
_FEWEST_TO_MEASURE = 20
Links = np.ndarray  # [L, 2] positions of posts


def same_value(column: pa.ChunkedArray) -> Links:
    """Links each post to the first one with the same value, or with a shared item of a list."""
    rows = np.arange(len(column))
    if pa.types.is_list(column.type):
        rows, column = pc.list_parent_indices(column).to_numpy(), pc.list_flatten(column)
    ids = value_ids(column)
    rows, ids = rows[ids >= 0], ids[ids >= 0]
    first_row_of_id = rows[np.unique(ids, return_index=True)[1]]
    return _links(rows, first_row_of_id[ids])


def near_images(fingerprints: pa.Table, among_first: int | None = None) -> Links:
    """Closest first. Perceptual hashes survive resizing and re-compression, and embeddings survive cropping.

    With `among_first`, near-copies are sought among that many leading posts only.
    """
    rows, bits = binary_matrix(fingerprints["image_bits"])
    if len(rows) < 2:
        return _links(rows, rows)
    identical = [same_value(fingerprints[name]) for name in ("image_bits", "image_phashes")]
    rows, bits = _without_repeats(rows, bits)

    phash_rows = pc.list_parent_indices(fingerprints["image_phashes"]).to_numpy()
    phashes = pc.list_flatten(fingerprints["image_phashes"]).to_numpy().view(np.uint8).reshape(-1, 8)
    by_phash = _within(*_without_repeats(phash_rows, phashes), PHASH_RADIUS, among_first)
    by_embedding = _within(rows, bits, _image_radius(bits), among_first)
    return np.concatenate([*identical, by_phash, by_embedding])


def near_texts(fingerprints: pa.Table, to_earliest: bool = False) -> Links:
    """Closest first. Of the texts that agree on a band of two min-hashes, each is compared with the one before it.

    With `to_earliest`, each is compared with the earliest of them instead.
    """
    rows, signatures = binary_matrix(fingerprints["min_hashes"], np.uint16)
    pairs, overlaps = np.zeros(0, dtype=np.int64), np.zeros(0)  # a pair is one number: first * len(rows) + second
    for band in signatures.view(np.uint32).T:
        order = np.argsort(band, kind="stable")
        ascending = band[order]
        repeats = np.flatnonzero(ascending[1:] == ascending[:-1]) + 1
        partners = np.searchsorted(ascending, ascending[repeats]) if to_earliest else repeats - 1
        first, second = order[partners], order[repeats]
        overlap = np.count_nonzero(signatures[first] == signatures[second], axis=1) / MIN_HASHES
        is_near = overlap >= TEXT_OVERLAP
        new_pairs = (first * len(rows) + second)[is_near]
        pairs, kept = np.unique(np.concatenate([pairs, new_pairs]), return_index=True)
        overlaps = np.concatenate([overlaps, overlap[is_near]])[kept]
    first, second = np.divmod(pairs[np.argsort(-overlaps, kind="stable")], max(len(rows), 1))
    return _links(rows[first], rows[second])


def _image_radius(bits: np.ndarray) -> float:
    """An encoder may put all of a corpus's images close together, so the radius also follows their usual distance."""
    if len(bits) <= _FEWEST_TO_MEASURE:
        return IMAGE_RADIUS * SIGN_BITS
    first, second = np.random.default_rng(0).integers(len(bits), size=(2, 1000))
    distances = np.bitwise_count(bits[first] ^ bits[second]).sum(1)
    return min(IMAGE_RADIUS * SIGN_BITS, 0.5 * np.quantile(distances, 0.75))


def _within(rows: np.ndarray, codes: np.ndarray, radius: float, among_first: int | None) -> Links:
    if among_first is None:
        return _link_to_neighbours(rows, codes, radius)
    is_target = rows < among_first
    distances, positions = (found[:, 0] for found in nearest_codes(codes, codes[is_target], 1))
    is_close = (distances <= radius) & (positions >= 0)
    return _links(rows[is_close], rows[is_target][positions[is_close]])


def _link_to_neighbours(rows: np.ndarray, codes: np.ndarray, radius: float) -> Links:
    """Links each code to only a few neighbours, because all pairs within the radius could be billions."""
    links = [_links(rows, rows)]
    while len(rows):
        distances, positions = nearest_codes(codes, codes, _NEIGHBOURS)
        is_close = (distances <= radius) & (positions >= 0)
        query, rank = np.nonzero(is_close)
        closest_first = np.argsort(distances[query, rank], kind="stable")
        links.append(_links(rows[query][closest_first], rows[positions[query, rank]][closest_first]))
        # All k neighbours may lie in one dense cluster. Search again on half of those, so that clusters link up.
        again = np.flatnonzero(is_close.all(1))[::2]
        rows, codes = rows[again], codes[again]
    return np.concatenate(links)


def _without_repeats(rows: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row with each distinct code, and that code."""
    as_values = np.ascontiguousarray(codes).view(f"V{codes.shape[1]}")
    first = np.unique(as_values, return_index=True)[1]
    return rows[first], codes[first]


def _links(first: np.ndarray, second: np.ndarray) -> Links:
    """Without links from a post to itself."""
    return np.stack([first, second], axis=1)[first != second].astype(np.int64)
