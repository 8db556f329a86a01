"""The matcher: a light residual projection over each embedding, and the library of key pairs."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from vaeclip.copies.neighbours import nearest_vectors
from vaeclip.papers.mixture import Mixture

RANK = 32
SCALE = 100.0  # CLIP's inverse temperature
_CANDIDATES = 12


class Projection(nn.Module):
    """Starts as the identity. An absent embedding, which is all zeros, stays absent."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(width, RANK) / width**0.5)
        self.up = nn.Parameter(torch.zeros(RANK, width))

    def forward(self, embeddings: Tensor) -> Tensor:
        return normalize(torch.addmm(embeddings, embeddings @ self.down, self.up))


class Matcher(nn.Module):
    mixture: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.image, self.text = Projection(width), Projection(width)
        self.register_buffer("mixture", torch.tensor(Mixture()))

    def forward(self, images: Tensor, texts: Tensor) -> tuple[Tensor, Tensor]:
        return self.image(images), self.text(texts)

    def mismatch_probability(self, cosines: Tensor) -> Tensor:
        clean = Mixture(*self.mixture.tolist()).clean_probability(cosines.detach().cpu().numpy())
        return 1 - torch.from_numpy(clean).to(cosines)


def key_pairs(
    vectors: np.ndarray, ids: np.ndarray, other_ids: np.ndarray, clean: np.ndarray, posterior: np.ndarray
) -> np.ndarray:
    """Matching Eq. 5: for each pair, the position of the clean pair nearest to it in one modality.

    `vectors` [N, D] and `ids` are that modality's. A pair that shares an image or a text is no neighbour; a pair
    that has no other gets -1.
    """
    members = np.flatnonzero(clean)
    if not len(members):
        return np.full(len(ids), -1)
    # One pair stands for each distinct image or text, so that a viral one cannot fill the candidates.
    members = members[np.argsort(-posterior[members], kind="stable")]
    members = members[np.unique(ids[members], return_index=True)[1]]
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    candidates = members[nearest_vectors(vectors[first], vectors[members], _CANDIDATES)][inverse]
    allowed = (ids[candidates] != ids[:, None]) & (other_ids[candidates] != other_ids[:, None])
    return np.where(allowed.any(1), candidates[np.arange(len(ids)), allowed.argmax(1)], -1)
