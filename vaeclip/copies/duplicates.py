"""Links between copies and near-copies of posts, and the groups that they form."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vaeclip.copies.fingerprints import MIN_HASHES, as_matrix, codes
from vaeclip.copies.neighbours import SIGN_BITS, nearest_codes

IMAGE_RADIUS = 0.15  # share of sign bits; a cosine of about .89
TEXT_OVERLAP = 0.5
PHASH_RADIUS = 4
LARGEST_SHARE = 0.15  # near-copies alone never grow a group past this share of the posts, or 50 posts
_NEIGHBOURS = 6
Links = np.ndarray  # [L, 2] positions of posts


def same_value(column: pa.ChunkedArray) -> Links:
    """Links each post to the first one with the same value, or with a shared item of a list."""
    rows = np.arange(len(column))
    if pa.types.is_list(column.type):
        rows, column = pc.list_parent_indices(column).to_numpy(), pc.list_flatten(column)
    values = codes(column)
    rows, values = rows[values >= 0], values[values >= 0]
    return _links(rows, rows[np.unique(values, return_index=True)[1]][values])


def near_images(prints: pa.Table, to_first: int | None = None) -> Links:
    """Closest first. Perceptual hashes survive resizing and re-compression, and embeddings survive cropping.

    With `to_first`, near-copies are sought among that many leading posts only.
    """
    rows, bits = as_matrix(prints["image_bits"])
    if len(rows) < 2:
        return _links(rows, rows)
    identical = [same_value(prints[name]) for name in ("image_bits", "image_phashes")]
    distinct = _distinct(bits)
    rows, bits = rows[distinct], bits[distinct]
    # An encoder may crowd all of a corpus's images together, so the radius also follows their typical distance.
    others = np.random.default_rng(0).integers(len(bits), size=(2, 1000))
    typical = np.quantile(np.bitwise_count(bits[others[0]] ^ bits[others[1]]).sum(1), 0.75)
    radius = min(IMAGE_RADIUS * SIGN_BITS, 0.5 * typical) if len(bits) > 20 else IMAGE_RADIUS * SIGN_BITS
    owners = pc.list_parent_indices(prints["image_phashes"]).to_numpy()
    hashes = pc.list_flatten(prints["image_phashes"]).to_numpy().view(np.uint8).reshape(-1, 8)
    distinct = _distinct(hashes)
    by_hash = _within(owners[distinct], hashes[distinct], PHASH_RADIUS, to_first)
    return np.concatenate([*identical, by_hash, _within(rows, bits, radius, to_first)])


def near_texts(prints: pa.Table, to_earliest: bool = False) -> Links:
    """Closest first. Of the texts that agree on a band of min-hashes, each is compared with the one before it.

    With `to_earliest`, each is compared with the earliest of them instead.
    """
    rows, signatures = as_matrix(prints["min_hashes"], np.uint16)
    found, overlaps = np.zeros(0, dtype=np.int64), np.zeros(0)
    for band in signatures.view(np.uint32).T:
        order = np.argsort(band, kind="stable")
        together = np.flatnonzero(band[order[1:]] == band[order[:-1]])
        earlier = np.searchsorted(band[order], band[order[together]]) if to_earliest else together
        first, second = order[earlier], order[together + 1]
        overlap = np.count_nonzero(signatures[first] == signatures[second], axis=1) / MIN_HASHES
        pairs = np.concatenate([found, (first * len(rows) + second)[overlap >= TEXT_OVERLAP]])
        found, kept = np.unique(pairs, return_index=True)
        overlaps = np.concatenate([overlaps, overlap[overlap >= TEXT_OVERLAP]])[kept]
    first, second = np.divmod(found[np.argsort(-overlaps, kind="stable")], max(len(rows), 1))
    return _links(rows[first], rows[second])


def components(n: int, links: Iterable[Links]) -> np.ndarray:
    first, second = np.concatenate(list(links)).T
    return connected_components(coo_array((np.ones(len(first), bool), (first, second)), (n, n)), directed=False)[
        1
    ].astype(np.int64)


def duplicate_groups(prints: pa.Table, given: pa.ChunkedArray | None = None) -> np.ndarray:
    """A group number for each post. Posts with the same image, text or `given` value always share one."""
    certain = [same_value(prints["image_hashes"]), same_value(prints["text_hash"])]
    cores = components(len(prints), certain + ([] if given is None else [same_value(given)]))
    near = cores[np.concatenate([same_value(prints["missing_images"]), near_images(prints), near_texts(prints)])]
    sizes = np.bincount(cores)
    groups = components(len(sizes), [near])
    limit = max(50, LARGEST_SHARE * len(prints))
    # Where links would chain past the limit, take them again one by one and leave out those that do.
    chained = np.bincount(groups, sizes)[groups] > limit
    sets = DisjointSet(np.flatnonzero(chained).tolist())
    for first, second in near[chained[near[:, 0]] & (near[:, 0] != near[:, 1])].tolist():
        joined = sizes[sets[first]] + sizes[sets[second]]
        if joined <= limit and sets.merge(first, second):
            sizes[sets[first]] = joined
    groups[chained] = [len(sizes) + sets[core] for core in sets]
    return codes(pa.chunked_array([groups[cores]]))


def near_copies(prints: pa.Table, reference: pa.Table) -> dict[str, np.ndarray]:
    """Which posts have a copy or near-copy of their image, and of their text, among the reference posts."""
    both = pa.concat_tables([reference.select(prints.column_names), prints])
    found = {}
    by_image = near_images(both, to_first=len(reference))
    by_text = np.concatenate([near_texts(both), near_texts(both, to_earliest=True)])
    for side, exact, near in (("image", "image_hashes", by_image), ("text", "text_hash", by_text)):
        same = components(len(both), [same_value(both[exact])])
        known = np.zeros(len(both), dtype=bool)
        known[same[: len(reference)]] = True
        links = same[near]
        known[links[known[links].any(axis=1)]] = True
        found[side] = known[same[len(reference) :]]
    return found


def _within(rows: np.ndarray, bits: np.ndarray, radius: float, to_first: int | None) -> Links:
    """Links to a few neighbours each: all pairs within the radius could be billions."""
    if to_first is not None:
        distances, positions = (each[:, 0] for each in nearest_codes(bits, bits[rows < to_first], 1))
        close = (distances <= radius) & (positions >= 0)
        return _links(rows[close], rows[rows < to_first][positions[close]])
    links = []
    while len(rows):
        distances, positions = nearest_codes(bits, bits, _NEIGHBOURS)
        close = (distances <= radius) & (positions >= 0)
        query, rank = np.nonzero(close)
        order = np.argsort(distances[query, rank], kind="stable")
        links.append(_links(rows[query][order], rows[positions[query, rank]][order]))
        # An image in a crowd of variants has seen only that crowd. Thinned out, crowds find each other.
        crowded = np.flatnonzero(close.all(1))[::2]
        rows, bits = rows[crowded], bits[crowded]
    return np.concatenate(links or [_links(rows, rows)])


def _distinct(rows: np.ndarray) -> np.ndarray:
    return np.unique(np.ascontiguousarray(rows).view(f"V{rows.shape[1]}"), return_index=True)[1]


def _links(first: np.ndarray, second: np.ndarray) -> Links:
    return np.stack([first, second], axis=1)[first != second].astype(np.int64)
