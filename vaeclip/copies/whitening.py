"""Image embeddings with what many pictures have in common played down.

A screenshot's embedding is nearest to other screenshots of that app, and a meme's to other memes. After whitening, it
is nearest to the photo that it shows.
"""

import numpy as np

_MOST_TO_FIT = 10_000


class Whitening:
    def __init__(self, vectors: np.ndarray, rows: np.ndarray) -> None:
        """These `rows` of the unit `vectors` show what is common. There may be any number, or none."""
        sample, width = vectors[rows[:: 1 + len(rows) // _MOST_TO_FIT]], vectors.shape[1]
        variances, directions = np.linalg.eigh(sample.T @ sample / max(len(sample), 1))
        # Adding the mean variance keeps a direction that the sample happens to lack from outweighing the rest.
        self.matrix = directions / np.sqrt(variances + 1 / width)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """Unit vectors. A row of zeros stays so."""
        whitened = vectors @ self.matrix
        whitened /= np.sqrt(np.vecdot(whitened, whitened)).clip(1e-6)[:, None]
        return whitened

    def for_plain_vectors(self, query: np.ndarray) -> np.ndarray:
        """Its products with vectors are those of the whitened query with whitened ones, but for their lengths."""
        return self.matrix @ (query @ self.matrix)
