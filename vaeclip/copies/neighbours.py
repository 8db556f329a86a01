"""Nearest neighbours without an N x N matrix: exact for small sets, by an inverted index over sign bits for large."""

import faiss
import numpy as np

from vaeclip.features.fingerprints import sign_bits

_EXACT_UP_TO = 20_000
_BLOCK = 1024


def nearest_codes(queries: np.ndarray, codes: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Hamming distances and positions, both [Q, k], of the nearest codes. A position of -1 means none."""
    bits = 8 * codes.shape[1]
    index = exact = faiss.IndexBinaryFlat(bits)
    if len(codes) > _EXACT_UP_TO:
        index = faiss.IndexBinaryIVF(exact, bits, int(2 * len(codes) ** 0.5))
        # A rough clustering is enough, and a good one would take longer than the search.
        index.cp.niter = 4
        index.cp.max_points_per_centroid = 20
        index.cp.min_points_per_centroid = 1
        index.nprobe = 6
        index.train(np.ascontiguousarray(codes))
    index.add(np.ascontiguousarray(codes))
    return index.search(np.ascontiguousarray(queries), k)


def nearest_vectors(queries: np.ndarray, vectors: np.ndarray, k: int) -> np.ndarray:
    """[Q, k] positions of the unit vectors with the highest cosine, best first."""
    search = _search_exactly if len(vectors) <= _EXACT_UP_TO else _search_by_sign_bits
    return search(queries, vectors, min(k, len(vectors)))


def _search_exactly(queries: np.ndarray, vectors: np.ndarray, k: int) -> np.ndarray:
    import torch

    gallery = torch.from_numpy(vectors).float().T
    blocks = torch.from_numpy(queries).split(_BLOCK // 4)
    return torch.cat([(block.float() @ gallery).topk(k).indices for block in blocks]).numpy()


def _search_by_sign_bits(queries: np.ndarray, vectors: np.ndarray, k: int) -> np.ndarray:
    """Take twice as many candidates by their bits, and put those in order by their cosines."""
    # Embeddings all point in much the same direction. Less their mean, they differ in far more bits.
    sample = vectors[:: len(vectors) // _EXACT_UP_TO]
    mean = sample.mean(0, dtype=np.float32).astype(vectors.dtype)
    _, candidates = nearest_codes(sign_bits(queries - mean), sign_bits(vectors - mean), 2 * k)
    for start in range(0, len(queries), _BLOCK):
        rows = slice(start, start + _BLOCK)
        cosines = np.einsum(
            "qd,qkd->qk", queries[rows].astype(np.float32), vectors[candidates[rows]].astype(np.float32)
        )
        candidates[rows] = np.take_along_axis(candidates[rows], np.argsort(-cosines, axis=1), axis=1)
    return candidates[:, :k] % len(vectors)  # where the index found too few, -1 becomes the last vector
