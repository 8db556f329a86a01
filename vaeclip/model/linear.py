"""Linear views of a post, for the paths that skip the network and for the baselines."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, issparse
from torch import Tensor, nn

from vaeclip.evidence.ngrams import BUCKETS, count_ngrams
from vaeclip.model.network import centred

# Each view, with the part of a post that it speaks for.
VIEWS = {"image": "image", "text": "text", "product": "mismatch", "ngrams": "style"}
# Inverse strengths of the penalty. Each view gets a path at both, and calibration weighs them.
PENALTIES = {"image": (0.03, 3.0), "text": (0.03, 3.0), "product": (0.03, 3.0), "ngrams": (1.0, 30.0)}


class Views(nn.Module):
    means: Tensor
    rarity: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(2, width))
        self.register_buffer("rarity", torch.zeros(BUCKETS))

    def fit(self, images: Tensor, texts: Tensor, wording: Sequence[str | None], weights: np.ndarray) -> None:
        for mean, embeddings in zip(self.means, (images, texts)):
            share = torch.from_numpy(weights) * embeddings.any(1)
            mean.copy_(share @ embeddings / share.sum().clamp(min=1e-9))
        holders = np.bincount(count_ngrams(wording).indices, minlength=BUCKETS)
        self.rarity.copy_(torch.from_numpy(np.where(holders > 1, 1 + np.log(len(wording) / holders.clip(1)), 0)))

    def forward(self, images: Tensor, texts: Tensor, wording: Sequence[str | None]) -> dict[str, Any]:
        """Each view as a matrix of unit rows, with zeros for a post that lacks it."""
        images, texts = centred(images, self.means[0]), centred(texts, self.means[1])
        ngrams = count_ngrams(wording)
        ngrams.data *= self.rarity.numpy()[ngrams.indices]
        lengths = csr_array((ngrams.data**2, ngrams.indices, ngrams.indptr), ngrams.shape).sum(1) ** 0.5
        ngrams.data /= np.repeat(lengths.clip(1e-9), np.diff(ngrams.indptr))
        return {
            "image": images.numpy(),
            "text": texts.numpy(),
            "product": nn.functional.normalize(images * texts).numpy(),
            "ngrams": ngrams,
        }


def fit_logistic(
    view: Any, labels: np.ndarray, weights: np.ndarray, classes: int, penalties: Sequence[float]
) -> np.ndarray:
    """[features + 1, penalties, classes]: weights, with the bias last. The classes count equally."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    fitted = np.zeros((view.shape[1] + 1, len(penalties), classes), dtype=np.float32)
    used = np.flatnonzero(np.bincount(view.indices, view.data)) if issparse(view) else np.arange(view.shape[1])
    if len(np.unique(labels)) < 2 or not len(used):
        return fitted
    view = view[:, used] if issparse(view) else view
    model = LogisticRegression(warm_start=True, class_weight="balanced", max_iter=100)
    for position, penalty in enumerate(penalties):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.set_params(C=penalty).fit(view, labels, weights)
        found = np.vstack([model.coef_.T, model.intercept_])
        fitted[np.append(used, -1)[:, None], position, model.classes_] = (
            found if found.shape[1] > 1 else found * [-0.5, 0.5]
        )
    return fitted


def apply_logistic(view: Any, fitted: np.ndarray) -> np.ndarray:
    """[N, penalties, classes] logits, zero for a post that lacks the view: absence is no evidence."""
    weights = fitted[:-1].reshape(len(fitted) - 1, -1)
    # NumPy's threads would spin against those of the networks around this, so torch multiplies.
    products = view @ weights if issparse(view) else (torch.from_numpy(view) @ torch.from_numpy(weights)).numpy()
    logits = products + fitted[-1].ravel()
    return (logits * has_view(view)[:, None]).reshape(-1, *fitted.shape[1:])


def has_view(view: Any) -> np.ndarray:
    return np.diff(view.indptr) > 0 if issparse(view) else np.einsum("nd,nd->n", view, view) > 0
