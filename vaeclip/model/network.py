"""Vae-Clip: the matcher and the style VAE of stage one, under the fusion and the classifier of stage two."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from vaeclip.model.fusion import find_fusion
from vaeclip.model.matcher import Matcher
from vaeclip.model.style import STYLE_WIDTH, StyleVae
from vaeclip.papers.batch_rng import BatchRng, dropout
from vaeclip.settings import ModelSettings

PARTS = ("image", "text", "mismatch", "style")
_LENGTH = 4.0  # of a standardised embedding


class FusionInputs(NamedTuple):
    """What stage two sees of B posts. Whatever a post lacks is zeros."""

    image: Tensor  # [B, W], in the space that image and text share
    text: Tensor  # [B, W]
    mismatch: Tensor  # [B, 2]: the similarity and the mismatch probability, centred
    style: Tensor  # [B, 16]

    def without(self, *parts: str) -> "FusionInputs":
        return self._replace(**{part: torch.zeros_like(getattr(self, part)) for part in parts})


class Fused(NamedTuple):
    semantic: Tensor
    fused: Tensor
    logits: Tensor


def is_present(embeddings: Tensor) -> Tensor:
    """[B, 1]: a unit vector, and not the zeros of an absent one."""
    return torch.linalg.vector_norm(embeddings, dim=1, keepdim=True) > 0.5


def centred(embeddings: Tensor, mean: Tensor) -> Tensor:
    return normalize(embeddings - mean) * is_present(embeddings)


class Network(nn.Module):
    means: Tensor  # [2, D]: of the training images and texts, or zeros

    def __init__(self, width: int, classes: int, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        # Each part has its own seed, so that switching one off leaves the others' starting weights alone.
        seed = int(torch.randint(2**31, ()))
        self.register_buffer("means", torch.zeros(2, width))
        self.matcher = Matcher(width) if settings.matcher else None
        torch.manual_seed(seed + 1)
        self.style = StyleVae(width, classes, settings.style) if settings.style != "none" and classes else None
        if not classes:
            return
        torch.manual_seed(seed + 2)
        shared, semantic = settings.similarity_width, settings.semantic_width
        self.shared = nn.Linear(width, shared)
        self.semantic = nn.Linear(2 * shared + 2, semantic)
        self.widen_style = nn.Linear(STYLE_WIDTH, semantic)  # Eq. 15 adds the two, so they need one width
        self.fusion = find_fusion(settings.fusion)(semantic)
        self.hidden = nn.Linear(semantic, semantic)
        self.classifier = nn.Linear(semantic, classes)
        self.similarity = nn.Parameter(torch.tensor([1.0, 0.0]), settings.similarity_scale)

    def stage_two_parameters(self) -> dict[str, Tensor]:
        return {
            name: values
            for name, values in self.named_parameters()
            if values.requires_grad and not name.startswith(("matcher.", "style."))
        }

    def standardised(self, embeddings: Tensor, modality: int) -> Tensor:
        return centred(embeddings, self.means[modality]) * _LENGTH if self.settings.standardise else embeddings

    @torch.no_grad()
    def style_of(self, texts: Tensor) -> Tensor:
        if self.style is None:
            return texts.new_zeros(len(texts), STYLE_WIDTH)
        return self.style(self.standardised(texts, 1)) * is_present(texts)

    def forward(self, images: Tensor, texts: Tensor, style: Tensor) -> tuple[FusionInputs, Tensor, Tensor]:
        """[B, D] embeddings -> what stage two sees, the similarity [B] and the mismatch probability [B]."""
        has_image, has_text = is_present(images), is_present(texts)
        with torch.no_grad():
            if self.matcher:
                images, texts = self.matcher(images, texts)
            similarity = torch.linalg.vecdot(images, texts)
            probability, mismatch = torch.full_like(similarity, torch.nan), images.new_zeros(len(images), 2)
            if self.matcher:
                probability = self.matcher.mismatch_probability(similarity)
                clean_mean, _, noisy_mean, *_ = self.matcher.mixture
                scaled = (2 * similarity - clean_mean - noisy_mean) / (clean_mean - noisy_mean)
                mismatch = torch.stack([scaled.clamp(-4, 4), 2 * probability - 1], dim=1) * (has_image & has_text)
        image, text = self.shared(self.standardised(images, 0)), self.shared(self.standardised(texts, 1))
        return FusionInputs(image * has_image, text * has_text, mismatch, style * has_text), similarity, probability

    def fuse(self, seen: FusionInputs, noise: BatchRng | None = None) -> Fused:
        """Eq. 1 and 13-16."""
        rate = self.settings.dropout
        semantic = dropout(self.semantic(torch.cat([seen.image, seen.text, seen.mismatch], dim=1)).relu(), rate, noise)
        fused = self.fusion(torch.stack([semantic, *([self.widen_style(seen.style)] if self.style else [])], dim=1))
        return Fused(semantic, fused, self.classifier(dropout(self.hidden(fused).relu(), rate, noise)))

    def similarity_logit(self, seen: FusionInputs) -> Tensor:
        """Eq. 2. The sigmoid of a bare cosine spans only .27 to .73, hence the option of a scale and a bias."""
        return self.similarity[0] * cosine_similarity(seen.image, seen.text) + self.similarity[1]
