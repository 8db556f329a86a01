"""The columns that embedding adds to a post, and converting them between Arrow and NumPy."""

import hashlib
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

EMBEDDING_OF = {"image": "image_embedding", "text": "text_embedding"}  # a modality -> its column
EMBEDDINGS = list(EMBEDDING_OF.values())
HASHES = ["image_hashes", "image_phashes", "text_hash"]


def present(column: pa.ChunkedArray) -> np.ndarray:
    """[N] booleans, false where the column is null."""
    return column.is_valid().to_numpy(zero_copy_only=False)


def embedding_column(vectors: list[np.ndarray | None], width: int) -> pa.Array:
    """Variable-size lists, because Parquet readers disagree about nulls in fixed-size ones."""
    absent = np.array([vector is None for vector in vectors], dtype=bool)
    values = np.array([vector for vector in vectors if vector is not None], dtype=np.float16).reshape(-1)
    offsets = np.concatenate([[0], np.cumsum(~absent)]).astype(np.int32) * width
    return pa.ListArray.from_arrays(offsets, pa.array(values), mask=pa.array(absent))


def embedding_matrix(column: pa.ChunkedArray, width: int, dtype: type = np.float16) -> np.ndarray:
    """[N, width], with zeros where the embedding is absent."""
    matrix: np.ndarray = np.zeros((len(column), width), dtype=dtype)
    matrix[present(column)] = pc.list_flatten(column).to_numpy().reshape(-1, width)
    return matrix


def embedding_matrices(posts: pa.Table, width: int, dtype: type = np.float16) -> dict[str, np.ndarray]:
    """The `embedding_matrix` of each modality."""
    return {modality: embedding_matrix(posts[name], width, dtype) for modality, name in EMBEDDING_OF.items()}


def binary_column(rows: np.ndarray, valid: np.ndarray) -> pa.Array:
    """Each row of a matrix as one value of fixed size, or as null where it is not `valid`."""
    size = rows.shape[1] * rows.itemsize
    validity = pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(pa.binary(size), len(rows), [validity, pa.py_buffer(np.ascontiguousarray(rows))])


def binary_matrix(column: pa.ChunkedArray, dtype: type = np.uint8) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `binary_column`: the positions of the valid rows, and those rows."""
    valid, size = column.drop_null().combine_chunks(), column.type.byte_width
    content = np.frombuffer(valid.buffers()[1] or b"", np.uint8, count=len(valid) * size, offset=valid.offset * size)
    return np.flatnonzero(present(column)), content.reshape(-1, size).view(dtype)


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def text_hash(text: str | None) -> str | None:
    return content_hash(text.encode()) if text else None


def count_values(column: pa.ChunkedArray) -> Counter[str]:
    """How often each value occurs, leaving out nulls."""
    return Counter({row["values"]: row["counts"] for row in pc.value_counts(column).to_pylist() if row["values"]})


def first_values(lists: pa.ChunkedArray) -> pa.ChunkedArray:
    """The first value of each list, or null if it is empty."""
    return pc.list_element(pc.list_slice(lists, 0, 1, return_fixed_size_list=True), 0)
