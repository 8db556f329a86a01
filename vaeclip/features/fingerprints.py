"""Fingerprints: a few hundred bytes a post, which are enough to find its copies in a store or from a saved model."""

import functools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip import hashing, storage
from vaeclip.store.column_groups import Column, ColumnGroup, PartReader
from vaeclip.store.columns import EMBEDDING_OF, HASHES, binary_column, embedding_matrix, present
from vaeclip.store.reader import Store
from vaeclip.threads import map_on_cores

SIGN_BITS = 1024
MIN_HASHES = 64
EXCERPT_CHARACTERS = 280
# What `copies.duplicates` compares.
FINGERPRINT_COLUMNS = [*HASHES, "missing_images", "image_bits", "min_hashes"]
# What `copies.lookup` compares.
LOOKUP_COLUMNS = [*FINGERPRINT_COLUMNS, "wording_hash"]

_ROWS_AT_ONCE = 1024
_SHINGLE_BYTES = 7  # about a word of English, and two to three Chinese characters
_SHORTEST_TEXT = 24  # bytes; two posts that both say little more than #storm are not copies
_READ_CHARACTERS = 2000
_LINKS_MENTIONS_AND_PUNCTUATION = re.compile(r"https?:\S*|\bRT\b|@[\w-]+|[\W_]")
_LINK = re.compile(r"https?:\S*")
_DECIMAL = re.compile(r"\d[.,]\d")
_FNV_PRIME = np.uint32(16777619)
# Stores and models hold what these random numbers give, and RandomState is the one generator that NumPy never changes.
_ODD_MULTIPLIERS = np.random.RandomState(0).randint(0, 2**31, MIN_HASHES).astype(np.uint32) * 2 + 1


@functools.cache
def _hyperplanes(width: int) -> np.ndarray:
    return np.random.RandomState(0).standard_normal((width, SIGN_BITS)).astype(np.float32)


def sign_bits(vectors: np.ndarray) -> np.ndarray:
    """[N, 128] bytes. The share of bits that differ estimates the angle between two vectors, over pi."""
    bits = np.empty((len(vectors), SIGN_BITS // 8), dtype=np.uint8)
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        bits[rows] = np.packbits(vectors[rows].astype(np.float32) @ _hyperplanes(vectors.shape[1]) > 0, axis=1)
    return bits


def min_hashes(texts: list[bytes]) -> np.ndarray:
    """[N, 64] uint16. The share of these that agree estimates the share of shingles that two texts have in common.

    A shingle is a run of `_SHINGLE_BYTES` bytes. All texts are joined, so that NumPy hashes every run in one pass.
    """
    padded = [text.ljust(_SHINGLE_BYTES) for text in texts]
    lengths = np.array([len(text) for text in padded], dtype=np.int64)
    joined = np.frombuffer(b"".join(padded) + bytes(_SHINGLE_BYTES), dtype=np.uint8)
    shingles = np.zeros(lengths.sum(), dtype=np.uint32)
    for offset in range(_SHINGLE_BYTES):
        shingles = (shingles ^ joined[offset : offset + len(shingles)]) * _FNV_PRIME
    shingles ^= shingles >> 15

    bytes_left_in_text = np.repeat(np.cumsum(lengths), lengths) - np.arange(len(shingles))
    shingles = shingles[bytes_left_in_text >= _SHINGLE_BYTES]  # the others reach into the next text
    counts = lengths - _SHINGLE_BYTES + 1
    starts = np.cumsum(counts) - counts
    minima = [np.minimum.reduceat(shingles * multiplier, starts) for multiplier in _ODD_MULTIPLIERS]
    return np.stack(minima, axis=1).astype(np.uint16)


def _wording_columns(posts: pa.Table) -> pa.Table:
    """Links, mentions, case and punctuation do not count. A text that is too short without them has no min-hashes.

    Every word of such a short text may matter, and so its `wording_hash` counts all but its links.
    """
    texts = [text or "" for text in posts["text"].to_pylist()]
    starts = [_wording(text[:_READ_CHARACTERS]) for text in texts]
    is_long_enough = np.array([len(start) >= _SHORTEST_TEXT for start in starts], dtype=bool)
    wordings = [
        start + _wording(text[_READ_CHARACTERS:]) + _decimals(text) if is_long else _LINK.sub("", text).strip().encode()
        for text, start, is_long in zip(texts, starts, is_long_enough)
    ]
    hashes = pa.array([hashing.hash63(wording) if wording else None for wording in wordings], pa.int64())
    return pa.table({"min_hashes": binary_column(min_hashes(starts), is_long_enough), "wording_hash": hashes})


def _wording(text: str) -> bytes:
    return _LINKS_MENTIONS_AND_PUNCTUATION.sub("", text).casefold().encode()


def _decimals(text: str) -> bytes:
    """Without its punctuation, 1.5 would equal 15."""
    return " ".join(_DECIMAL.findall(text)).encode()


def _sign_bit_column(name: str, posts: pa.Table) -> pa.Array:
    embeddings = posts[name]
    width = pc.max(pc.list_value_length(embeddings)).as_py() or 1  # none of these posts may have one
    return binary_column(sign_bits(embedding_matrix(embeddings, width)), present(embeddings))


FINGERPRINTS = ColumnGroup(
    name="fingerprints",
    version=1,
    columns={
        **{
            f"{modality}_bits": Column([name], functools.partial(_sign_bit_column, name))
            for modality, name in EMBEDDING_OF.items()
        },
        **dict.fromkeys(("min_hashes", "wording_hash"), Column(["text"], _wording_columns)),
    },
)


def load_fingerprints(store: Store, rows: np.ndarray, columns: Sequence[str] = ()) -> pa.Table:
    """`post` and the `FINGERPRINT_COLUMNS` of some ascending rows, with any other `columns` of the store or the group.

    Of the column `text` only the start is kept, under the name `excerpt`.
    """

    def read(located: tuple[PartReader, np.ndarray]) -> pa.Table:
        reader, positions = located
        posts = reader.read([*FINGERPRINT_COLUMNS, *columns], [FINGERPRINTS], positions)
        if "text" in columns:
            excerpts = pc.utf8_slice_codeunits(posts["text"], 0, EXCERPT_CHARACTERS)
            posts = posts.drop_columns("text").append_column("excerpt", excerpts)
        return posts.add_column(0, "post", content_of(posts))

    return pa.concat_tables(map_on_cores(read, store.locate(rows), storage.readers_for(store.url)))


def content_of(posts: pa.Table) -> pa.ChunkedArray:
    """Equal for two posts with the same text and the same images. Needs the hashes."""
    images = pc.binary_join(posts["image_hashes"], " ")
    return pc.binary_join_element_wise(posts["text_hash"].fill_null(""), images, " ")


def has_image(fingerprints: pa.Table) -> np.ndarray:
    return present(fingerprints["image_bits"])


def has_text(fingerprints: pa.Table) -> np.ndarray:
    return present(fingerprints["text_hash"])
