"""Logistic regressions on the model's own split, saved with it.

They get what helps any model: repeats counted once, a penalty chosen on grouped folds, and calibration on those folds.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.torch
import scipy.optimize
import torch
from scipy.special import log_softmax, softmax
from torch import Tensor, nn

from vaeclip import storage
from vaeclip.copies.splits import assign_groups
from vaeclip.evidence.ngrams import BUCKETS
from vaeclip.model.linear import Views, apply_logistic, fit_logistic, has_view
from vaeclip.store.outputs import Output

_PENALTIES = (0.3, 3.0, 30.0)
_FOLDS = 3


class Baselines(nn.Module):
    prior: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.views = Views(width)
        self.register_buffer("prior", torch.zeros(classes))
        sizes = {"image": width, "text": width, "both": 2 * width, "ngrams": BUCKETS}
        self.weights = nn.ParameterDict(
            {name: nn.Parameter(torch.zeros(size + 1, 1, classes), False) for name, size in sizes.items()}
        )
        self.biases = nn.ParameterDict({name: nn.Parameter(torch.zeros(classes), False) for name in sizes})

    @classmethod
    def load(cls, model: Output, width: int, classes: int) -> "Baselines":
        baselines = cls(width, classes)
        baselines.load_state_dict(safetensors.torch.load(model.read("baselines.safetensors")))
        return baselines

    def save(self, model: str) -> None:
        storage.write(f"{model}/baselines.safetensors", safetensors.torch.save(self.state_dict()))

    def fit(
        self,
        images: Tensor,
        texts: Tensor,
        wording: Sequence[str | None],
        labels: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray,
    ) -> None:
        classes = len(self.prior)
        prior = np.bincount(labels, minlength=classes).clip(1) / len(labels)
        self.prior.copy_(torch.from_numpy(prior))
        self.views.fit(images, texts, wording, weights)
        folds = assign_groups(groups, labels, np.ones(_FOLDS), 0)
        at_prior = weights * (prior / np.bincount(labels, weights, classes).clip(1e-9))[labels]
        for name, view in self._views(images, texts, wording).items():
            held_out, usable = np.zeros((len(labels), len(_PENALTIES), classes)), has_view(view)
            for fold in range(_FOLDS):
                rows = usable & (folds != fold)
                fitted = fit_logistic(view[rows], labels[rows], weights[rows], classes, _PENALTIES)
                held_out[folds == fold] = apply_logistic(view[folds == fold], fitted)
            fits = [_scale_and_bias(logits, labels, at_prior) for logits in held_out.swapaxes(0, 1)]
            best = int(np.argmin([fit.fun for fit in fits]))
            fitted = fit_logistic(view[usable], labels[usable], weights[usable], classes, [_PENALTIES[best]])
            self.weights[name].copy_(torch.from_numpy(fitted * fits[best].x[0]))
            self.biases[name].copy_(torch.from_numpy(fits[best].x[1:]))

    def forward(self, images: Tensor, texts: Tensor, wording: Sequence[str | None]) -> dict[str, np.ndarray]:
        """Each baseline's probabilities, [B, C]."""
        found = {"majority": np.tile(self.prior.numpy(), (len(images), 1))}
        for name, view in self._views(images, texts, wording).items():
            found[name] = softmax(apply_logistic(view, self.weights[name].numpy())[:, 0] + self.biases[name].numpy(), 1)
        return found

    def _views(self, images: Tensor, texts: Tensor, wording: Sequence[str | None]) -> dict[str, Any]:
        views = self.views(images, texts, wording)
        views["both"] = np.hstack([views["image"], views["text"]])
        return {name: views[name] for name in ("image", "text", "both", "ngrams")}


def _scale_and_bias(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Any:
    def loss(x: np.ndarray) -> float:
        return -np.average(log_softmax(x[0] * logits + x[1:], 1)[np.arange(len(labels)), labels], weights=weights)

    classes = logits.shape[1]
    return scipy.optimize.minimize(loss, np.r_[1.0, np.zeros(classes)], bounds=[(0.05, 20), *[(None, None)] * classes])
