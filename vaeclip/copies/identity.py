"""Exact copies: integer ids for equal images and texts, and recognising a post that a model has seen."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.features.fingerprints import content_of


def value_ids(column: pa.ChunkedArray) -> np.ndarray:
    """One integer a distinct value, and -1 for null."""
    if pa.types.is_string(column.type):
        column = column.cast(pa.large_string())  # joined, the chunks may pass 2 GiB
    return pc.dictionary_encode(column.combine_chunks()).indices.fill_null(-1).to_numpy().astype(np.int64)


def image_ids(posts: pa.Table) -> np.ndarray:
    hashes = pc.binary_join(posts["image_hashes"], " ")
    return value_ids(pc.if_else(pc.equal(hashes, ""), None, hashes))


def text_ids(posts: pa.Table) -> np.ndarray:
    return value_ids(posts["text_hash"])


def row_identity(posts: pa.Table) -> pa.ChunkedArray:
    """Equal for the same row of a corpus with the same content. Needs `key`, and `post` or the hashes."""
    content = posts["post"] if "post" in posts.column_names else content_of(posts)
    return pc.binary_join_element_wise(posts["key"], content, " ")
