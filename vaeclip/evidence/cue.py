"""The cue: how much nearer an image is to phrases for doctored photos than to phrases for plain ones."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vaeclip.evidence.source import Evidence, EvidenceSource
from vaeclip.features.batch import Batch
from vaeclip.features.cues import read_cue

if TYPE_CHECKING:
    from vaeclip.training.fold import Fold


class Cue(EvidenceSource):
    """It needs no labels, so it cannot have memorised an event."""

    name = "cue"
    reason = "image"
    requires = ("image",)
    slopes = (0.7,)
    slope_penalty = 5.0
    averages_folds = True

    direction: Tensor  # [D + 1]: with its offset last, so that training images get a mean of 0 and a variance of 1

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.register_buffer("direction", torch.zeros(width + 1))

    def fit(self, fold: "Fold") -> None:
        self.direction.copy_(fold.once(lambda: self._standardised_direction(fold)))

    def forward(self, batch: Batch) -> Evidence:
        cue = batch.embeddings["image"] @ self.direction[:-1] + self.direction[-1]
        return Evidence.from_features(cue.clamp(-4, 4)[:, None], self.classes)

    def _standardised_direction(self, fold: "Fold") -> Tensor:
        direction = torch.from_numpy(read_cue(fold.data.selection.store.output))
        batch, _, weights = fold.all_examples()
        if not batch.has("image").any():
            return self.direction
        mean = batch.mean("image", weights) @ direction
        deviations = batch.embeddings["image"] @ direction - mean
        std = np.average(deviations.square().numpy(), weights=weights * batch.has("image").numpy()) ** 0.5
        return torch.cat([direction, -mean[None]]) / max(std, 1e-4)
