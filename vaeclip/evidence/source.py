"""What a source of evidence is. The calibrator, the reasons, the baselines and the saved weights all follow from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from vaeclip.features.batch import Batch
from vaeclip.store.column_groups import ColumnGroup

if TYPE_CHECKING:
    from vaeclip.training.fold import Fold
    from vaeclip.training.stage import Record


@dataclass(frozen=True)
class Evidence:
    """What one source says about B posts, for C classes. The calibrator learns how much each part counts."""

    logits: Tensor  # [B, K, C]: K opinions on the class. One that fails on held-out posts is muted, never reversed.
    features: Tensor  # [B, F]: numbers of about unit size, each of which may speak for any class

    @classmethod
    def from_logits(cls, logits: Tensor) -> "Evidence":
        return cls(logits, logits.new_zeros(len(logits), 0))

    @classmethod
    def from_features(cls, features: Tensor, classes: int) -> "Evidence":
        return cls(features.new_zeros(len(features), 0, classes), features)

    @classmethod
    def mean(cls, several: Sequence["Evidence"]) -> "Evidence":
        logits = torch.stack([each.logits for each in several]).mean(0)
        return cls(logits, torch.stack([each.features for each in several]).mean(0))

    def where(self, applies: Tensor) -> "Evidence":
        """No evidence on the posts for which `applies` [B] is false."""
        return Evidence(self.logits * applies[:, None, None], self.features * applies[:, None])


@dataclass(frozen=True)
class Explanation:
    evidence: Evidence
    without: dict[str, Evidence]  # for each reason, what the evidence would be without that part of the post
    scores: dict[str, Tensor] = field(default_factory=dict)  # [B] each: further columns of the scores


class EvidenceSource(nn.Module):
    """A model of one kind of evidence. A copy is fitted on each fold, and the copies' evidence is averaged.

    All that it learns must lie in its parameters and buffers, whose shapes are fixed when it is built.
    """

    name: ClassVar[str]  # in the calibrator and in the saved weights
    reason: ClassVar[str]  # its effect is reported in the column reason_<reason>, which sources may share
    # All the modalities that it reads. It says nothing of a post that lacks one. With none, it reads what a post has.
    requires: ClassVar[tuple[str, ...]] = ()
    column_groups: ClassVar[tuple[ColumnGroup, ...]] = ()  # their columns are in each batch

    # Where the calibrator starts, and so where it stays if there are few posts to learn from.
    trust: ClassVar[tuple[float, ...]] = ()  # for each of the K logits: its weight, before a softplus
    slopes: ClassVar[tuple[float, ...]] = ()  # for each of the F features: what it adds to the log-odds of not real
    slope_penalty: ClassVar[float] = 1.0  # how hard the slopes are held at their start, in units of one post's loss

    # True if the folds differ only in parameters that the evidence is linear in. Only their mean is then kept.
    averages_folds: ClassVar[bool] = False
    # True if every worker takes part in each `fit`. Otherwise the folds are shared out between the workers.
    is_distributed: ClassVar[bool] = False

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def fit(self, fold: "Fold") -> "list[Record] | None":
        """Learn from `fold.examples()`. A source that trains in epochs returns their records."""
        return None

    def forward(self, batch: Batch) -> Evidence:
        raise NotImplementedError

    def explain(self, batch: Batch) -> Explanation:
        evidence = self(batch).where(batch.has(*self.requires))
        nothing = Evidence(torch.zeros_like(evidence.logits), torch.zeros_like(evidence.features))
        return Explanation(evidence, without={self.reason: nothing})


def column_groups_of(sources: Iterable[EvidenceSource | type[EvidenceSource]]) -> list[ColumnGroup]:
    """Each group that any of the sources needs, once."""
    return list({group.name: group for source in sources for group in source.column_groups}.values())
