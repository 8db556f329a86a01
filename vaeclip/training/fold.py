"""One fold of cross-fitting: the posts that one copy of a source of evidence learns from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vaeclip.copies.splits import TRAIN, VAL
from vaeclip.features.batch import Batch
from vaeclip.training.checkpoints import checkpoint_name
from vaeclip.training.data import TrainingData
from vaeclip.training.loop import Loop

T = TypeVar("T")


class Examples(NamedTuple):
    batch: Batch
    labels: np.ndarray  # [B] numbers of classes, with 0 for real
    weights: np.ndarray  # [B], lower for a post that has many copies


def training_examples(data: TrainingData, weights: np.ndarray) -> Examples:
    """The training posts in the sample. `weights` has one entry for each post of `data`."""
    positions = np.flatnonzero(data.selection.splits[data.sample] == TRAIN)
    rows = data.sample[positions]
    return Examples(data.sample_batch(positions), data.selection.labels[rows], weights[rows])


@dataclass(frozen=True, kw_only=True)
class Fold:
    """Each array has one entry for each post of `data`."""

    number: int
    data: TrainingData
    weights: np.ndarray
    is_held_out: np.ndarray  # training posts whose labels this fold must not see
    seed: int
    loop: Loop
    digest: str  # of the data and of the settings that made the folds
    shared: list[Any] = field(default_factory=list)  # see `once`

    @property
    def train(self) -> np.ndarray:
        """The positions of the posts to learn from."""
        return np.flatnonzero((self.data.selection.splits == TRAIN) & ~self.is_held_out)

    @property
    def val(self) -> np.ndarray:
        return np.flatnonzero(self.data.selection.splits == VAL)

    def examples(self) -> Examples:
        """The posts to learn from, in one batch. Of a large set, this is a sample."""
        batch, labels, weights = self.all_examples()
        mine = np.flatnonzero(self.may_learn_from())
        return Examples(batch.take(mine), labels[mine], weights[mine])

    def all_examples(self) -> Examples:
        """The training posts of all folds, for statistics that need no labels."""
        return training_examples(self.data, self.weights)

    def may_learn_from(self) -> np.ndarray:
        """Booleans: which of `all_examples` are this fold's."""
        sample = self.data.sample
        return ~self.is_held_out[sample][self.data.selection.splits[sample] == TRAIN]

    def once(self, compute: Callable[[], T]) -> T:
        """One value that all folds of a source share, such as features that are slow to compute."""
        if not self.shared:
            self.shared.append(compute())
        return self.shared[0]

    def checkpoint_name(self, stage: str, settings: dict[str, Any]) -> str:
        return checkpoint_name(self.digest, self.seed, self.number, stage, settings)
