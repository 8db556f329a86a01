"""One source's copies, one for each fold, as a single source."""

import copy
from collections.abc import Callable
from typing import cast

import torch
from torch import nn

from vaeclip.evidence.source import Evidence, EvidenceSource, Explanation
from vaeclip.features.batch import Batch
from vaeclip.papers.initialisation import seeded


class FoldEnsemble(nn.Module):
    def __init__(self, build: Callable[[], EvidenceSource], folds: int, seed: int) -> None:
        super().__init__()
        self.folds = nn.ModuleList()
        for fold in range(folds):
            with seeded(seed, fold):
                self.folds.append(build())
            if self.first.averages_folds:
                break

    @property
    def copies(self) -> list[EvidenceSource]:
        return cast(list[EvidenceSource], list(self.folds))

    @property
    def first(self) -> EvidenceSource:
        return self.copies[0]

    def copies_to_fit(self, folds: int) -> list[EvidenceSource]:
        """One for each fold. Pass them to `keep` once they are fitted."""
        return [copy.deepcopy(self.first) for _ in range(folds)] if self.first.averages_folds else self.copies

    @torch.no_grad()
    def keep(self, fitted: list[EvidenceSource]) -> None:
        if self.first.averages_folds:
            self.first.load_state_dict(fitted[0].state_dict())
            for name, values in self.first.named_parameters():
                values.copy_(torch.stack([source.get_parameter(name) for source in fitted]).mean(0))

    def explain(self, batch: Batch) -> Explanation:
        """The mean over the folds."""
        each = [source.explain(batch) for source in self.copies]
        if len(each) == 1:
            return each[0]
        return Explanation(
            evidence=Evidence.mean([one.evidence for one in each]),
            without={reason: Evidence.mean([one.without[reason] for one in each]) for reason in each[0].without},
            scores={name: torch.stack([one.scores[name] for one in each]).mean(0) for name in each[0].scores},
        )
