"""The matcher: a light residual projection of each embedding, which stands in for training the encoder itself."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from vaeclip.features.batch import Batch
from vaeclip.papers.mixture import Mixture

RANK = 32
SCALE = 100.0  # CLIP's inverse temperature


class Projection(nn.Module):
    """Starts as the identity. An absent embedding, which is all zeros, stays absent."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(width, RANK) / width**0.5)
        self.up = nn.Parameter(torch.zeros(RANK, width))

    def forward(self, embeddings: Tensor) -> Tensor:
        return normalize(torch.addmm(embeddings, embeddings @ self.down, self.up))


class Matcher(nn.Module):
    mixture: Tensor  # the fields of a `Mixture` over the projected pairs' cosines

    def __init__(self, width: int) -> None:
        super().__init__()
        self.image, self.text = Projection(width), Projection(width)
        self.register_buffer("mixture", torch.tensor(Mixture()))

    def forward(self, batch: Batch) -> Batch:
        projected = {modality: self.project(modality, values) for modality, values in batch.embeddings.items()}
        return replace(batch, embeddings=projected)

    def project(self, modality: str, embeddings: Tensor) -> Tensor:
        return self.get_submodule(modality)(embeddings)

    def fitted_mixture(self) -> Mixture:
        return Mixture(*self.mixture.tolist())

    def mismatch_probability(self, cosines: Tensor) -> Tensor:
        clean = self.fitted_mixture().clean_probability(cosines.detach().cpu().numpy())
        return 1 - torch.from_numpy(clean).to(cosines)

    def mismatch_features(self, cosines: Tensor, probability: Tensor) -> Tensor:
        """[B, 2]: the cosine, as -1 for a random pair and 1 for a usual clean one, and the probability, centred."""
        clean_mean, _, noisy_mean, *_ = self.mixture
        scaled = (2 * cosines - clean_mean - noisy_mean) / (clean_mean - noisy_mean)
        return torch.stack([scaled.clamp(-4, 4), 2 * probability - 1], dim=1)
