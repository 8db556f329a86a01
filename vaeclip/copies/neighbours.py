"""Nearest neighbours without an N x N matrix: exact for small sets, by an inverted index over sign bits for large."""

import functools

import faiss
import numpy as np

SIGN_BITS = 1024
_EXACT_UP_TO = 20_000
_BLOCK = 1024


@functools.cache
def _hyperplanes(width: int) -> np.ndarray:
    # Saved models hold these bits, and RandomState is the generator whose stream NumPy never changes.
    return np.random.RandomState(0).standard_normal((width, SIGN_BITS)).astype(np.float32)


def sign_bits(vectors: np.ndarray) -> np.ndarray:
    """[N, 128] bytes. The share of bits that differ estimates the angle between two vectors, over pi."""
    planes = _hyperplanes(vectors.shape[1])
    blocks = (vectors[at : at + _BLOCK].astype(np.float32) for at in range(0, max(len(vectors), 1), _BLOCK))
    return np.concatenate([np.packbits(block @ planes > 0, axis=1) for block in blocks])


def nearest_codes(queries: np.ndarray, codes: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Hamming distances and positions, both [Q, k], of the nearest codes. A position of -1 means none."""
    bits = 8 * codes.shape[1]
    index = exact = faiss.IndexBinaryFlat(bits)
    if len(codes) > _EXACT_UP_TO:
        index = faiss.IndexBinaryIVF(exact, bits, int(2 * len(codes) ** 0.5))
        index.cp.niter, index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 4, 20, 1
        index.nprobe = 6
        index.train(np.ascontiguousarray(codes))
    index.add(np.ascontiguousarray(codes))
    return index.search(np.ascontiguousarray(queries), k)


def nearest_vectors(queries: np.ndarray, vectors: np.ndarray, k: int) -> np.ndarray:
    """[Q, k] positions of the unit vectors with the highest cosine, best first."""
    k = min(k, len(vectors))
    if len(vectors) <= _EXACT_UP_TO:
        import torch

        base = torch.from_numpy(vectors).float().T
        return torch.cat(
            [(block.float() @ base).topk(k).indices for block in torch.from_numpy(queries).split(_BLOCK // 4)]
        ).numpy()
    # Embeddings crowd into a cone, and centring them makes far better use of the bits.
    centre = vectors[:: len(vectors) // _EXACT_UP_TO].mean(0, dtype=np.float32).astype(vectors.dtype)
    _, candidates = nearest_codes(sign_bits(queries - centre), sign_bits(vectors - centre), 2 * k)
    for at in range(0, len(queries), _BLOCK):
        block = candidates[at : at + _BLOCK]
        cosines = np.einsum(
            "qd,qkd->qk", queries[at : at + _BLOCK].astype(np.float32), vectors[block].astype(np.float32)
        )
        block[:] = np.take_along_axis(block, np.argsort(-cosines, axis=1), axis=1)
    return candidates[:, :k] % len(vectors)
