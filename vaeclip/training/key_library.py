"""The matching paper's key library (its Figure 1): for each pair, the clean pairs that are nearest to it."""

import numpy as np

from vaeclip.copies.neighbours import nearest_vectors

_CANDIDATES = 12


def key_pairs(
    vectors: np.ndarray, ids: np.ndarray, other_ids: np.ndarray, is_clean: np.ndarray, posterior: np.ndarray
) -> np.ndarray:
    """[N]: for each pair, the position of the clean pair that is nearest to it in one modality, or -1 if it has none.

    `vectors` [N, D] and `ids` are that modality's. A pair that shares its image or its text does not count.
    """
    clean = np.flatnonzero(is_clean)
    if not len(clean):
        return np.full(len(ids), -1)
    # The surest pair stands for each distinct image or text, so that a viral one cannot fill the candidates.
    surest_first = clean[np.argsort(-posterior[clean], kind="stable")]
    library = surest_first[np.unique(ids[surest_first], return_index=True)[1]]

    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    candidates = library[nearest_vectors(vectors[first], vectors[library], _CANDIDATES)][inverse]
    shares_nothing = (ids[candidates] != ids[:, None]) & (other_ids[candidates] != other_ids[:, None])
    nearest = candidates[np.arange(len(ids)), shares_nothing.argmax(1)]
    return np.where(shares_nothing.any(1), nearest, -1)
