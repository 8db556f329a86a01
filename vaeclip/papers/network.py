"""Vae-Clip's network: the matcher and the style VAE of stage one, under the fusion and the classifier of stage two."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vaeclip.features.batch import MODALITIES, Batch
from vaeclip.papers import vae_clip
from vaeclip.papers.batch_rng import BatchRng, dropout
from vaeclip.papers.initialisation import draw_seed
from vaeclip.papers.matcher import Matcher
from vaeclip.papers.settings import NetworkSettings
from vaeclip.papers.style_vae import STYLE_WIDTH, StyleVae

_STANDARDISED_LENGTH = 4.0


class FusionInputs(NamedTuple):
    """What stage two is given of B posts. Whatever a post lacks is zeros."""

    image: Tensor  # [B, W], in the space that image and text share
    text: Tensor  # [B, W]
    mismatch: Tensor  # [B, 2]: see `Matcher.mismatch_features`
    style: Tensor  # [B, 16]

    def without(self, name: str) -> "FusionInputs":
        return self._replace(**{name: torch.zeros_like(getattr(self, name))})


class FusionOutputs(NamedTuple):
    semantic: Tensor  # [B, S]
    fused: Tensor  # [B, S]
    logits: Tensor  # [B, C]


class Network(nn.Module):
    means: Tensor  # [2, D]: of the training images and texts, or zeros

    def __init__(self, width: int, classes: int, settings: NetworkSettings, fusion: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("means", torch.zeros(len(MODALITIES), width))
        # Each part has its own seed, so that switching one off leaves the others' starting weights alone.
        seed = draw_seed()
        self.matcher = Matcher(width) if settings.matcher else None
        torch.manual_seed(seed + 1)
        self.style = StyleVae(width, classes, settings.style) if settings.style != "none" else None
        torch.manual_seed(seed + 2)
        shared, semantic = settings.similarity_width, settings.semantic_width
        self.shared = nn.Linear(width, shared)
        self.semantic = nn.Linear(2 * shared + 2, semantic)
        self.widen_style = nn.Linear(STYLE_WIDTH, semantic)  # fusion adds the two, so they need one width
        self.fusion = fusion(semantic)
        self.hidden = nn.Linear(semantic, semantic)
        self.classifier = nn.Linear(semantic, classes)
        # The scale and the bias of the similarity's logit.
        self.similarity = nn.Parameter(torch.tensor([1.0, 0.0]), requires_grad=settings.similarity_scale)

    def stage_two_parameters(self) -> dict[str, Tensor]:
        return {
            name: values
            for name, values in self.named_parameters()
            if values.requires_grad and not name.startswith(("matcher.", "style."))
        }

    def standardised(self, batch: Batch, modality: str) -> Tensor:
        if not self.settings.standardise:
            return batch.embeddings[modality]
        return batch.centred(modality, self.means[MODALITIES.index(modality)]) * _STANDARDISED_LENGTH

    @torch.no_grad()
    def style_of(self, batch: Batch) -> Tensor:
        """[B, 16]"""
        if self.style is None:
            return batch.embeddings["text"].new_zeros(len(batch), STYLE_WIDTH)
        return self.style(self.standardised(batch, "text"))

    def forward(self, batch: Batch, style: Tensor | None = None) -> tuple[FusionInputs, dict[str, Tensor]]:
        """Stage two's inputs, and the matcher's `similarity` and `mismatch_probability` [B] if there is a matcher.

        Stage one is frozen while stage two trains, so its `style` vectors may be worked out once and passed in.
        """
        style = self.style_of(batch) if style is None else style
        mismatch, pair_scores = style.new_zeros(len(batch), 2), {}
        if self.matcher:
            with torch.no_grad():
                batch = self.matcher(batch)
                cosines = batch.cosines()
                probability = self.matcher.mismatch_probability(cosines)
                mismatch = self.matcher.mismatch_features(cosines, probability)
            pair_scores = {"similarity": cosines, "mismatch_probability": probability}
        has_image, has_text = batch.present["image"][:, None], batch.present["text"][:, None]
        inputs = FusionInputs(
            image=self.shared(self.standardised(batch, "image")) * has_image,
            text=self.shared(self.standardised(batch, "text")) * has_text,
            mismatch=mismatch * (has_image & has_text),
            style=style * has_text,
        )
        return inputs, pair_scores

    def fuse(self, inputs: FusionInputs, rng: BatchRng | None = None) -> FusionOutputs:
        """Stage two. Dropout applies only with an `rng`."""
        multimodal = vae_clip.multimodal_features(inputs.image, inputs.text, inputs.mismatch)
        semantic = dropout(self.semantic(multimodal).relu(), self.settings.dropout, rng)
        features = [semantic, self.widen_style(inputs.style)] if self.style else [semantic]
        fused = self.fusion(torch.stack(features, dim=1))
        hidden = dropout(self.hidden(fused).relu(), self.settings.dropout, rng)
        return FusionOutputs(semantic, fused, vae_clip.class_logits(self.classifier, hidden))

    def losses(self, batch: Batch, style: Tensor, labels: Tensor, rng: BatchRng | None) -> dict[str, Tensor]:
        """Stage two's total as "loss", and its two terms, each [B]. Only pairs have a similarity loss."""
        inputs, _ = self(batch, style)
        label = vae_clip.label_loss(self.fuse(inputs, rng).logits, labels)
        scale, bias = self.similarity
        logit = vae_clip.similarity_logit(vae_clip.similarity(inputs.image, inputs.text), scale, bias)
        similarity = vae_clip.similarity_loss(logit, is_real=labels == 0) * batch.has("image", "text")
        total = vae_clip.detection_loss(label, similarity, self.settings.similarity_weight)
        return {"loss": total, "label": label, "similarity": similarity}
