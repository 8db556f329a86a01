"""The linear paths: logistic regressions that go past the network. With few independent posts they overfit less."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import nn

from vaeclip.evidence.logistic import Matrix, apply_logistic, fit_logistic, has_features
from vaeclip.evidence.source import Evidence, EvidenceSource
from vaeclip.evidence.views import BothView, ImageView, NgramView, ProductView, TextView, View
from vaeclip.features.batch import Batch

if TYPE_CHECKING:
    from vaeclip.training.fold import Fold


class LinearSource(EvidenceSource):
    """A strongly and a weakly penalised logistic regression on one view. The calibrator weighs the two."""

    view_type: ClassVar[type[View]]
    inverse_penalties: ClassVar[tuple[float, ...]] = (0.03, 3.0)  # scikit-learn's C
    trust = (-1.0, -1.0)
    averages_folds = True

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.view = self.view_type(width)
        shape = (self.view.size + 1, len(self.inverse_penalties), classes)
        self.coefficients = nn.Parameter(torch.zeros(shape), requires_grad=False)

    @classmethod
    def baseline(cls) -> tuple[str, type[View]]:
        """The name and the view of the baseline that reports show for this source."""
        return cls.name, cls.view_type

    def fit(self, fold: "Fold") -> None:
        self.view, matrix, labels, weights = fold.once(lambda: self._view_all_examples(fold))
        rows = fold.may_learn_from() & has_features(matrix)
        fitted = fit_logistic(matrix[rows], labels[rows], weights[rows], self.classes, self.inverse_penalties)
        self.coefficients.copy_(torch.from_numpy(fitted))

    def forward(self, batch: Batch) -> Evidence:
        logits = apply_logistic(self.view(batch), self.coefficients.numpy())
        return Evidence.from_logits(torch.from_numpy(logits).float())

    def _view_all_examples(self, fold: "Fold") -> tuple[View, Matrix, np.ndarray, np.ndarray]:
        """All folds share one view, so that their coefficients can be averaged."""
        batch, labels, weights = fold.all_examples()
        self.view.fit(batch, weights)
        return self.view, self.view(batch), labels, weights


class ImagePath(LinearSource):
    name = "image"
    reason = "image"
    requires = ("image",)
    view_type = ImageView
    trust = (0.0, -2.0)


class TextPath(LinearSource):
    name = "text"
    reason = "text"
    requires = ("text",)
    view_type = TextView


class ProductPath(LinearSource):
    name = "product"
    reason = "mismatch"
    requires = ("image", "text")
    view_type = ProductView
    trust = (-1.5, -1.5)

    @classmethod
    def baseline(cls) -> tuple[str, type[View]]:
        """The usual simple model of both modalities puts them side by side."""
        return "both", BothView


class NgramPath(LinearSource):
    name = "ngrams"
    reason = "style"
    requires = ("text",)
    view_type = NgramView
    inverse_penalties = (1.0, 30.0)
    trust = (-1.5, -1.0)
