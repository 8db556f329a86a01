"""The papers' equations. Each returns one value a post or pair, so that weights apply before any averaging.

"Vae-Clip" is the detection paper and "matching" the noise-robust matching paper.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy


def similarity_loss(logit: Tensor, is_real: Tensor) -> Tensor:
    """Vae-Clip Eq. 3-4. logit [B] is the image-text cosine, perhaps scaled; is_real [B] is boolean."""
    return binary_cross_entropy_with_logits(logit, is_real.to(logit.dtype), reduction="none")


def reconstruction_loss(rebuilt: Tensor, original: Tensor) -> Tensor:
    """Vae-Clip Eq. 8, first term, for a Gaussian decoder. [B, D] twice -> [B]."""
    return (rebuilt - original).square().sum(-1)


def kl_to_standard_normal(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Vae-Clip Eq. 8, second term. [B, Z] twice -> [B]."""
    return 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum(-1)


def label_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Vae-Clip Eq. 10 and 17. [B, C] and [B] -> [B]."""
    return cross_entropy(logits, labels, reduction="none")


def related_pairs(image_ids: Tensor, text_ids: Tensor) -> Tensor:
    """[B, B]: which pairs share an image or a text."""
    return (image_ids[:, None] == image_ids) | (text_ids[:, None] == text_ids)


def info_nce(images: Tensor, texts: Tensor, scale: float, related: Tensor) -> Tensor:
    """Matching Eq. 1-2. [B, D] unit vectors -> [2, B]: image to text, and text to image.

    Related pairs are not each other's negatives.
    """
    own = torch.arange(len(images), device=images.device)
    logits = (scale * images @ texts.T).masked_fill(related & (own[:, None] != own), -torch.inf)
    return torch.stack([label_loss(logits, own), label_loss(logits.T, own)])


def influence_factor(before: Tensor, after: Tensor) -> Tensor:
    """Matching Eq. 7-8. [2, B] losses of each pair's key pairs, before and after the twin's step -> [B]."""
    ratio = ((before + 1e-8) / (after + 1e-8)).mean(0)
    return torch.where(ratio < 1, ratio.tanh(), 1.0)
