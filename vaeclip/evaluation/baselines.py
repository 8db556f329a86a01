"""Logistic regressions on the model's own split, saved with it. There is one for each linear source of evidence.

They get what helps any model: repeats counted once, a penalty chosen on grouped folds, and calibration on those folds.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import safetensors.torch
import scipy.optimize
import torch
from scipy.special import log_softmax, softmax
from torch import Tensor, nn

from vaeclip import storage
from vaeclip.copies.splits import TRAIN, assign_groups
from vaeclip.detector.api import read_weights
from vaeclip.detector.card import SavedModel
from vaeclip.detector.migrations import upgrade_baselines
from vaeclip.evidence.catalogue import baseline_views
from vaeclip.evidence.logistic import apply_logistic, fit_logistic, has_features
from vaeclip.evidence.settings import EvidenceSettings
from vaeclip.evidence.views import View
from vaeclip.features.batch import Batch
from vaeclip.training.data import TrainingData
from vaeclip.training.fold import Examples, training_examples
from vaeclip.training.sampling import repeat_weights

FILE = "baselines.safetensors"
_INVERSE_PENALTIES = (0.3, 3.0, 30.0)
_FOLDS = 3


class Baseline(nn.Module):
    coefficients: Tensor
    bias: Tensor

    def __init__(self, view: View, classes: int) -> None:
        super().__init__()
        self.view, self.classes = view, classes
        self.register_buffer("coefficients", torch.zeros(view.size + 1, 1, classes))
        self.register_buffer("bias", torch.zeros(classes))

    def fit(self, examples: Examples, folds: np.ndarray, prior: np.ndarray) -> None:
        batch, labels, weights = examples
        self.view.fit(batch, weights)
        matrix = self.view(batch)
        usable = has_features(matrix)

        held_out = np.zeros((len(labels), len(_INVERSE_PENALTIES), self.classes))
        for fold in range(_FOLDS):
            rows = usable & (folds != fold)
            fitted = fit_logistic(matrix[rows], labels[rows], weights[rows], self.classes, _INVERSE_PENALTIES)
            held_out[folds == fold] = apply_logistic(matrix[folds == fold], fitted)

        class_weights = np.bincount(labels, weights, self.classes).clip(1e-9)
        weights_at_prior = weights * (prior / class_weights)[labels]
        scalings = [_fit_scaling(logits, labels, weights_at_prior) for logits in held_out.swapaxes(0, 1)]
        best = int(np.argmin([scaling.loss for scaling in scalings]))
        fitted = fit_logistic(matrix[usable], labels[usable], weights[usable], self.classes, [_INVERSE_PENALTIES[best]])
        self.coefficients.copy_(torch.from_numpy(fitted * scalings[best].scale))
        self.bias.copy_(torch.from_numpy(scalings[best].bias))

    def forward(self, batch: Batch) -> np.ndarray:
        logits = apply_logistic(self.view(batch), self.coefficients.numpy())[:, 0]
        return softmax(logits + self.bias.numpy(), 1)


class Baselines(nn.Module):
    prior: Tensor

    def __init__(self, views: Mapping[str, type[View]], width: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("prior", torch.zeros(classes))
        self.by_name = {name: Baseline(view(width), classes) for name, view in views.items()}
        self.models = nn.ModuleDict(self.by_name)  # the same modules, registered so that they are saved

    @classmethod
    def fit(cls, data: TrainingData, settings: EvidenceSettings) -> "Baselines":
        selection = data.selection
        baselines = cls(baseline_views(settings), selection.store.width, len(selection.classes))
        examples = training_examples(data, repeat_weights(selection))
        prior = np.bincount(examples.labels, minlength=len(selection.classes)).clip(1) / len(examples.labels)
        baselines.prior.copy_(torch.from_numpy(prior))
        groups = selection.groups[data.sample][selection.splits[data.sample] == TRAIN]
        folds = assign_groups(groups, examples.labels, np.ones(_FOLDS), seed=0)
        for baseline in baselines.by_name.values():
            baseline.fit(examples, folds, prior)
        return baselines

    @classmethod
    def load(cls, model: SavedModel) -> "Baselines":
        card = model.card
        weights = upgrade_baselines(card, read_weights(model, FILE))
        saved = {name: view for name, view in baseline_views(card.settings).items() if f"models.{name}.bias" in weights}
        baselines = cls(saved, card.encoder.width, len(card.classes))
        baselines.load_state_dict(weights)
        return baselines

    def save(self, folder: str) -> None:
        storage.write(f"{folder}/{FILE}", safetensors.torch.save(self.state_dict()))

    def forward(self, batch: Batch) -> dict[str, np.ndarray]:
        """Each baseline's probabilities, [B, C]."""
        majority = np.tile(self.prior.numpy(), (len(batch), 1))
        return {"majority": majority} | {name: baseline(batch) for name, baseline in self.by_name.items()}


class _Scaling(NamedTuple):
    scale: float
    bias: np.ndarray
    loss: float


def _fit_scaling(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> _Scaling:
    """Platt scaling: the factor and the biases that give held-out logits the lowest log-loss."""

    def loss(scale_and_bias: np.ndarray) -> float:
        log_probabilities = log_softmax(scale_and_bias[0] * logits + scale_and_bias[1:], 1)
        return -np.average(log_probabilities[np.arange(len(labels)), labels], weights=weights)

    classes = logits.shape[1]
    bounds = [(0.05, 20), *[(None, None)] * classes]
    found = scipy.optimize.minimize(loss, np.r_[1.0, np.zeros(classes)], bounds=bounds)
    return _Scaling(found.x[0], found.x[1:], found.fun)
