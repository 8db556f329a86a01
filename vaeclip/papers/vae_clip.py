"""The equations of Vae-Clip, the detection paper, in its order.

B counts posts, and C classes, of which the first is real. Each loss gives one value a post, so that posts can be
weighted before they are averaged. Equations 5, 12 and 19 only say that a loss is minimised, which `training.loop` does.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cosine_similarity, cross_entropy

Layer = Callable[[Tensor], Tensor]


def multimodal_features(image: Tensor, text: Tensor, mismatch: Tensor) -> Tensor:
    """Vae-Clip Eq. 1. [B, W], [B, W] and [B, 2] -> [B, 2W + 2]. `mismatch` is ours, and zeros without a matcher."""
    return torch.cat([image, text, mismatch], dim=1)


def similarity(image: Tensor, text: Tensor) -> Tensor:
    """Vae-Clip Eq. 2. [B, W] twice -> [B]."""
    return cosine_similarity(image, text)


def similarity_logit(similarity: Tensor, scale: Tensor | float, bias: Tensor | float) -> Tensor:
    """Vae-Clip Eq. 3, before its sigmoid. [B] -> [B].

    The paper has a scale of 1 and no bias. The sigmoid of such a bare cosine spans only .27 to .73.
    """
    return scale * similarity + bias


def similarity_loss(logit: Tensor, is_real: Tensor) -> Tensor:
    """Vae-Clip Eq. 4, which applies the sigmoid of Eq. 3. [B] and [B] booleans -> [B]."""
    return binary_cross_entropy_with_logits(logit, is_real.to(logit.dtype), reduction="none")


def style_distribution(encoder: Layer, text: Tensor) -> tuple[Tensor, Tensor]:
    """Vae-Clip Eq. 6. [B, D] -> the mean and the log-variance, each [B, Z]. The latter is kept from overflowing."""
    mean, log_variance = encoder(text).chunk(2, dim=1)
    return mean, log_variance.clamp(-20, 10)


def sample_style(mean: Tensor, log_variance: Tensor, standard_normal: Tensor) -> Tensor:
    """Vae-Clip Eq. 7, by the reparameterisation trick. [B, Z] three times -> [B, Z]."""
    return mean + (log_variance / 2).exp() * standard_normal


def reconstruction_loss(rebuilt: Tensor, original: Tensor) -> Tensor:
    """The first term of Vae-Clip Eq. 8, for a Gaussian decoder. [B, D] twice -> [B]."""
    return (rebuilt - original).square().sum(-1)


def kl_to_standard_normal(mean: Tensor, log_variance: Tensor) -> Tensor:
    """The second term of Vae-Clip Eq. 8. [B, Z] twice -> [B]."""
    return 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum(-1)


def vae_loss(reconstruction: Tensor, kl: Tensor, kl_weight: float) -> Tensor:
    """Vae-Clip Eq. 8. [B] twice -> [B]."""
    return reconstruction + kl_weight * kl


def style_label_logits(predictor: Layer, mean: Tensor) -> Tensor:
    """Vae-Clip Eq. 9. It predicts from the mean, and not from a sample. [B, Z] -> [B, C]."""
    return predictor(mean)


def label_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Vae-Clip Eq. 10, and Eq. 17, which is the same for the classifier. [B, C] and [B] -> [B]."""
    return cross_entropy(logits, labels, reduction="none")


def style_loss(vae: Tensor, label: Tensor) -> Tensor:
    """Vae-Clip Eq. 11: the total for the style VAE, from Eq. 8 and Eq. 10. [B] twice -> [B]."""
    return vae + label


def attention_scores(project: Layer, score: Layer, features: Tensor) -> Tensor:
    """Vae-Clip Eq. 13. [B, K, W] -> [B, K, 1], for K kinds of feature."""
    return score(project(features))


def attention_weights(scores: Tensor) -> Tensor:
    """Vae-Clip Eq. 14. [B, K, 1] -> [B, K, 1]."""
    return scores.softmax(1)


def fused_features(weights: Tensor, features: Tensor) -> Tensor:
    """Vae-Clip Eq. 15. [B, K, 1] and [B, K, W] -> [B, W]."""
    return (weights * features).sum(1)


def class_logits(classifier: Layer, features: Tensor) -> Tensor:
    """Vae-Clip Eq. 16, before its softmax, which `label_loss` applies. [B, W] -> [B, C]."""
    return classifier(features)


def detection_loss(label: Tensor, similarity: Tensor, similarity_weight: float) -> Tensor:
    """Vae-Clip Eq. 18: the total for stage two, from Eq. 17 and Eq. 4. The paper's weight is 1. [B] twice -> [B]."""
    return label + similarity_weight * similarity
