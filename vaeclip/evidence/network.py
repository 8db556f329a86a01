"""Vae-Clip's network as a source of evidence."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vaeclip.evidence.source import Evidence, EvidenceSource, Explanation
from vaeclip.features.batch import MODALITIES, Batch
from vaeclip.model.fusion import find_fusion
from vaeclip.papers.network import FusionInputs, Network
from vaeclip.papers.settings import NetworkSettings

if TYPE_CHECKING:
    from vaeclip.training.fold import Fold
    from vaeclip.training.stage import Record


class NetworkSource(EvidenceSource):
    """Its evidence is the classifier's logits, and the matcher's two features of mismatch."""

    name = "network"
    trust = (-1.5,)
    slopes = (0.0, 0.0)
    is_distributed = True

    def __init__(self, width: int, classes: int, settings: NetworkSettings) -> None:
        super().__init__(width, classes)
        self.network = Network(width, classes, settings, find_fusion(settings.fusion))

    def fit(self, fold: "Fold") -> "list[Record]":
        from vaeclip.training.network import FoldTrainer  # scoring need not wait for all that this imports

        if self.network.settings.standardise:
            self.network.means.copy_(fold.once(lambda: _means(fold)))
        return FoldTrainer(self.network, fold).fit()

    def forward(self, batch: Batch) -> Evidence:
        inputs, _ = self.network(batch)
        return self._evidence(inputs)

    def explain(self, batch: Batch) -> Explanation:
        """Each input of the fusion is a reason."""
        inputs, pair_scores = self.network(batch)
        without = {name: self._evidence(inputs.without(name)) for name in FusionInputs._fields}
        return Explanation(self._evidence(inputs), without, pair_scores)

    def _evidence(self, inputs: FusionInputs) -> Evidence:
        return Evidence(self.network.fuse(inputs).logits[:, None], inputs.mismatch)


def _means(fold: "Fold") -> Tensor:
    batch, _, weights = fold.all_examples()
    return torch.stack([batch.mean(modality, weights) for modality in MODALITIES])
