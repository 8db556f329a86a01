"""A few hundred bytes a post: enough to find its copies and near-copies, in a store or from a saved model."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.copies.neighbours import sign_bits
from vaeclip.store.parts import Store, embedding_matrix, present
from vaeclip.threads import map_on_cores

NEEDS = ["text", "image_embedding", "image_hashes", "image_phashes", "text_hash", "missing_images"]
FINGERPRINTS = ["image_hashes", "image_phashes", "text_hash", "image_bits", "min_hashes"]
MIN_HASHES = 64
EXCERPT_CHARACTERS = 280
_SHINGLE_BYTES = 7  # about a word of English, and two to three Chinese characters
_SHORTEST_WORDING = 24  # bytes; two posts that both say little more than #storm are not copies
_READ_CHARACTERS = 2000
_NOT_WORDING = re.compile(r"https?:\S*|\bRT\b|@[\w-]+|[\W_]")
_MULTIPLIERS = np.random.RandomState(0).randint(0, 2**31, MIN_HASHES).astype(np.uint32) * 2 + 1


def fingerprints(posts: pa.Table, width: int) -> pa.Table:
    """From a store's `NEEDS` columns. `post` is equal for two posts with the same text and the same images."""
    signatures, worded = min_hashes(posts["text"].to_pylist())
    return pa.table(
        {
            "post": content(posts),
            **{name: posts[name] for name in ("image_hashes", "image_phashes", "text_hash", "missing_images")},
            "image_bits": embedding_bits(posts["image_embedding"], width),
            "min_hashes": as_column(signatures, worded),
        }
    )


def embedding_bits(column: pa.ChunkedArray, width: int) -> pa.Array:
    return as_column(sign_bits(embedding_matrix(column, width)), present(column))


def min_hashes(texts: list[str | None]) -> tuple[np.ndarray, np.ndarray]:
    """[N, 64] uint16, whose agreement estimates the share of wording that two texts have in common.

    Links, mentions, case and punctuation do not count. Also returns which texts have enough wording to compare.
    """
    wordings = [_NOT_WORDING.sub("", (text or "")[:_READ_CHARACTERS]).casefold().encode() for text in texts]
    worded = np.array([len(wording) >= _SHORTEST_WORDING for wording in wordings], dtype=bool)
    padded = [wording.ljust(_SHINGLE_BYTES) for wording in wordings]
    lengths = np.array([len(wording) for wording in padded], dtype=np.int64)
    content = np.frombuffer(b"".join(padded) + bytes(_SHINGLE_BYTES), dtype=np.uint8)
    shingles = np.zeros(lengths.sum(), dtype=np.uint32)
    for offset in range(_SHINGLE_BYTES):
        shingles = (shingles ^ content[offset : offset + len(shingles)]) * np.uint32(16777619)
    shingles ^= shingles >> 15
    left = np.repeat(np.cumsum(lengths), lengths) - np.arange(len(shingles))
    shingles = shingles[left >= _SHINGLE_BYTES]
    counts = lengths - _SHINGLE_BYTES + 1
    starts = np.cumsum(counts) - counts
    minima = [np.minimum.reduceat(shingles * multiplier, starts) for multiplier in _MULTIPLIERS]
    return np.stack(minima, axis=1).astype(np.uint16), worded


def as_column(rows: np.ndarray, valid: np.ndarray) -> pa.Array:
    size = rows.shape[1] * rows.itemsize
    validity = pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(pa.binary(size), len(rows), [validity, pa.py_buffer(np.ascontiguousarray(rows))])


def as_matrix(column: pa.ChunkedArray, dtype: type = np.uint8) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `as_column`: the positions of the valid rows, and those rows."""
    valid, size = column.drop_null().combine_chunks(), column.type.byte_width
    content = np.frombuffer(valid.buffers()[1] or b"", np.uint8, len(valid) * size, valid.offset * size)
    return np.flatnonzero(present(column)), content.reshape(-1, size).view(dtype)


def describe(store: Store, rows: np.ndarray, columns: list[str], to_show: bool = False) -> pa.Table:
    """The fingerprints of some posts of a store, beside some of their columns.

    `to_show` adds what a report needs to show them as neighbours: an `excerpt` of the text, and `text_bits`.
    """

    def described(posts: pa.Table) -> pa.Table:
        added = {name: posts[name] for name in columns}
        if to_show:
            added["excerpt"] = pc.utf8_slice_codeunits(posts["text"], 0, EXCERPT_CHARACTERS)
            added["text_bits"] = embedding_bits(posts["text_embedding"], store.width)
        table = fingerprints(posts, store.width)
        return pa.table(dict(zip(table.column_names, table.columns)) | added)

    return pa.concat_tables(
        map_on_cores(described, store.take(rows, list({*NEEDS, *columns, *["text_embedding"] * to_show})))
    )


def has_image(prints: pa.Table) -> np.ndarray:
    return present(prints["image_bits"])


def has_text(prints: pa.Table) -> np.ndarray:
    return present(prints["text_hash"])


def codes(column: pa.ChunkedArray) -> np.ndarray:
    """One integer a distinct value, and -1 for null."""
    encoded = column.cast(pa.large_string()) if pa.types.is_string(column.type) else column
    return pc.dictionary_encode(encoded.combine_chunks()).indices.fill_null(-1).to_numpy().astype(np.int64)


def image_ids(prints: pa.Table) -> np.ndarray:
    hashes = pc.binary_join(prints["image_hashes"], " ")
    return codes(pc.if_else(pc.equal(hashes, ""), None, hashes))


def content(posts: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(
        posts["text_hash"].fill_null(""), pc.binary_join(posts["image_hashes"], " "), " "
    )


def identity(posts: pa.Table) -> pa.ChunkedArray:
    """Equal for the same row with the same content. Needs `key`, and `post` or the hashes."""
    return pc.binary_join_element_wise(
        posts["key"], posts["post"] if "post" in posts.column_names else content(posts), " "
    )
