"""The equations of the matching paper, on image-text matching despite mismatched pairs, in its order.

B counts the pairs of a batch, and N those of an epoch. A loss of shape [2, B] has each pair's value from image to text,
and from text to image. A pair's key pairs are the clean pairs nearest to it by image and by text.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from vaeclip.papers.mixture import subsample


def similarities(images: Tensor, texts: Tensor) -> Tensor:
    """Matching Eq. 1, for unit vectors. [B, D] twice -> [B, B], each image against each text."""
    return images @ texts.T


def info_nce(images: Tensor, texts: Tensor, scale: float, related: Tensor) -> Tensor:
    """Matching Eq. 2, before its mean. [B, D] twice -> [2, B].

    The paper omits `scale`, the inverse temperature. Pairs that are `related` [B, B] are not each other's negatives.
    """
    own = torch.arange(len(images), device=images.device)
    is_other = own[:, None] != own
    logits = similarities(scale * images, texts).masked_fill(related & is_other, -torch.inf)
    return torch.stack([cross_entropy(logits, own, reduction="none"), cross_entropy(logits.T, own, reduction="none")])


def fit_loss_mixture(losses: np.ndarray) -> Any:
    """Matching Eq. 3: two Gaussians over [N] losses, which have been scaled to lie between 0 and 1."""
    from sklearn.mixture import GaussianMixture

    return GaussianMixture(2, reg_covar=5e-4, random_state=0).fit(subsample(losses)[:, None])


def clean_posterior(losses: np.ndarray) -> np.ndarray:
    """Matching Eq. 4: the posterior of the Gaussian with the lower mean. [N] -> [N]. Equal losses are all clean."""
    if len(losses) < 2 or np.ptp(losses) == 0:
        return np.ones(len(losses), dtype=np.float32)
    scaled = ((losses - losses.min()) / np.ptp(losses)).astype(np.float64)
    mixture = fit_loss_mixture(scaled)
    return mixture.predict_proba(scaled[:, None])[:, mixture.means_.argmin()].astype(np.float32)


def clean_set(posterior: np.ndarray, threshold: float) -> np.ndarray:
    """Matching Eq. 5. [N] -> [N] booleans."""
    return posterior >= threshold


def key_pair_losses(pair_losses: Callable[[Tensor], Tensor], key_pairs: Iterable[Tensor], device: str) -> Tensor:
    """Matching Eq. 6: [2, B], the sum of Eq. 2 over each pair's two key pairs.

    `key_pairs` has [B] positions by image and [B] by text, with -1 for none. `pair_losses` gives Eq. 2 for positions.
    """
    by_image, by_text = key_pairs
    total = torch.zeros(2, len(by_image), device=device)
    for positions in (by_image, by_text):
        has_one = positions >= 0
        if has_one.any():
            total = total.index_add(1, has_one.nonzero().flatten().to(device), pair_losses(positions[has_one]))
    return total


def loss_ratio(before: Tensor, after: Tensor) -> Tensor:
    """Matching Eq. 7. Eq. 6 before and after the twin's step, [2, B] twice -> [B]. Under 1, the step did harm."""
    return ((before + 1e-8) / (after + 1e-8)).mean(0)


def influence_factor(ratio: Tensor) -> Tensor:
    """Matching Eq. 8. [B] -> [B]."""
    return torch.where(ratio < 1, ratio.tanh(), 1.0)


def weighted_pair_loss(pair_losses: Tensor, weights: Tensor) -> Tensor:
    """Matching Eq. 9. [2, B] and [B] -> a number."""
    return (weights * pair_losses.sum(0)).mean()


def library_loss(key_pair_losses: Tensor) -> Tensor:
    """Matching Eq. 10. Eq. 6, [2, B] -> a number."""
    return key_pair_losses.sum(0).mean()


def matching_loss(pairs: Tensor, library: Tensor | float) -> Tensor:
    """Matching Eq. 11: the total, from Eq. 9 and Eq. 10."""
    return pairs + library
