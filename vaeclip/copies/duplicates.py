"""Duplicate groups: the loose groups that links form. Keeping each on one side of a split stops leaks."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vaeclip.copies.identity import value_ids
from vaeclip.copies.links import Links, near_images, near_texts, same_value

# Near-copies alone never grow a group past the larger of these.
LARGEST_SHARE = 0.15
LARGEST_SMALL_GROUP = 50


def components(n: int, links: Iterable[Links]) -> np.ndarray:
    """[n]: the number of the connected component that each of n posts is in."""
    first, second = np.concatenate(list(links)).T
    graph = coo_array((np.ones(len(first), bool), (first, second)), (n, n))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def duplicate_groups(fingerprints: pa.Table, given: pa.ChunkedArray | None = None) -> np.ndarray:
    """A group number for each post. Posts with the same image, text or `given` value always share one."""
    exact = [same_value(fingerprints["image_hashes"]), same_value(fingerprints["text_hash"])]
    if given is not None:
        exact.append(same_value(given))
    exact_groups = components(len(fingerprints), exact)

    near = [same_value(fingerprints["missing_images"]), near_images(fingerprints), near_texts(fingerprints)]
    limit = max(LARGEST_SMALL_GROUP, LARGEST_SHARE * len(fingerprints))
    merged = _merge_up_to(limit, np.bincount(exact_groups), exact_groups[np.concatenate(near)])
    return value_ids(pa.chunked_array([merged[exact_groups]]))


def _merge_up_to(limit: float, sizes: np.ndarray, links: Links) -> np.ndarray:
    """A new number for each group, after joining those that are linked, but never into more than `limit` posts."""
    merged = components(len(sizes), [links])
    # In the components that came out too large, take the links again one by one, and skip those that pass the limit.
    too_large = np.bincount(merged, sizes)[merged] > limit
    sets = DisjointSet(np.flatnonzero(too_large).tolist())
    retaken = too_large[links[:, 0]] & (links[:, 0] != links[:, 1])
    for first, second in links[retaken].tolist():
        joined = sizes[sets[first]] + sizes[sets[second]]
        if joined <= limit and sets.merge(first, second):
            sizes[sets[first]] = joined
    merged[too_large] = [len(sizes) + sets[group] for group in sets]
    return merged


def first_of_each_group(order: np.ndarray, groups: np.ndarray, n: int) -> np.ndarray:
    """The first n positions in `order` that belong to different groups."""
    firsts = np.unique(groups[order], return_index=True)[1]
    return order[np.sort(firsts)[:n]]


def near_copies(fingerprints: pa.Table, reference: pa.Table) -> dict[str, np.ndarray]:
    """Which posts have a copy or near-copy of their image, and of their text, among the reference posts."""
    both = pa.concat_tables([reference.select(fingerprints.column_names), fingerprints])

    def copied(hashes: str, near: Links) -> np.ndarray:
        exact_groups = components(len(both), [same_value(both[hashes])])
        in_reference = np.zeros(len(both), dtype=bool)  # by exact group
        in_reference[exact_groups[: len(reference)]] = True
        linked_groups = exact_groups[near]
        touches_reference = in_reference[linked_groups].any(axis=1)
        in_reference[linked_groups[touches_reference]] = True
        return in_reference[exact_groups[len(reference) :]]

    return {
        "image": copied("image_hashes", near_images(both, among_first=len(reference))),
        "text": copied("text_hash", np.concatenate([near_texts(both), near_texts(both, to_earliest=True)])),
    }
