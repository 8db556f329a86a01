"""Cross-fitting: fit each source once for each fold, and keep its evidence on the posts that the fold left out."""

from collections.abc import Callable

import numpy as np

from vaeclip import hashing
from vaeclip.copies.splits import TRAIN, VAL, assign_groups
from vaeclip.detector.ensemble import FoldEnsemble
from vaeclip.detector.held_out import HeldOutEvidence
from vaeclip.detector.settings import FoldSettings
from vaeclip.papers.initialisation import seeded
from vaeclip.training.checkpoints import SavedState, checkpoint_name
from vaeclip.training.data import TrainingData
from vaeclip.training.fold import Fold
from vaeclip.training.loop import Loop
from vaeclip.training.sampling import repeat_weights
from vaeclip.training.stage import Record


class CrossFitting:
    def __init__(self, data: TrainingData, settings: FoldSettings, seed: int, loop: Loop) -> None:
        self.data, self.seed, self.loop = data, seed, loop
        selection = data.selection
        self.digest = hashing.digest(selection.digest, settings.only(FoldSettings))
        self.weights = np.ones(len(selection.rows), np.float32)
        if settings.discount_repeats:
            self.weights = repeat_weights(selection)

        # Duplicate groups stay whole. A single fold holds out nothing, and leaves calibration to the validation posts.
        self.count = settings.folds
        self.fold_of_post = np.full(len(selection.rows), -1)
        if self.count > 1:
            train = selection.splits == TRAIN
            shares = np.ones(self.count)
            self.fold_of_post[train] = assign_groups(selection.groups[train], selection.labels[train], shares, seed)

        self.is_val = selection.splits == VAL
        self.held_out: dict[str, HeldOutEvidence] = {}  # by source
        self.history: list[Record] = []

    def folds(self) -> list[Fold]:
        """For one source, since they share what it computes `once`."""
        shared: list[object] = []
        return [
            Fold(
                number=number,
                data=self.data,
                weights=self.weights,
                is_held_out=self.fold_of_post == number,
                seed=self.seed,
                loop=self.loop,
                digest=self.digest,
                shared=shared,
            )
            for number in range(self.count)
        ]

    def fit_together(self, ensemble: FoldEnsemble, between_folds: Callable[[], None]) -> None:
        """All workers fit each fold. Such a source keeps its own checkpoints, through the loop."""
        held_out = self._start(ensemble)
        copies = ensemble.copies_to_fit(self.count)
        for source, fold in zip(copies, self.folds()):
            if fold.number > 0:
                between_folds()
            with seeded(self.seed, fold.number):
                self.history += source.fit(fold) or []
            held_out.add(source, self.data, fold.is_held_out | self.is_val)
        ensemble.keep(copies)

    def fit_apart(self, ensemble: FoldEnsemble) -> None:
        """Each worker fits some of the folds alone, and then all exchange their results."""
        held_out, group, kind = self._start(ensemble), self.loop.group, type(ensemble.first)
        checkpoint = checkpoint_name(self.digest, self.seed, kind.__module__, kind.__qualname__)
        if saved := self.loop.checkpoints.load(checkpoint):
            ensemble.load_state_dict(saved.tensors.get("weights", {}))
            held_out.sums = saved.tensors["held_out"]
            return

        copies = ensemble.copies_to_fit(self.count)
        for source, fold in zip(copies, self.folds()):
            if fold.number % group.size == group.rank:
                with seeded(self.seed, fold.number):
                    source.fit(fold)
                held_out.add(source, self.data, fold.is_held_out)
        for number, source in enumerate(copies):
            source.load_state_dict(group.broadcast(source.state_dict, source=number % group.size))
        held_out.sums = {name: group.all_reduce(values) for name, values in held_out.sums.items()}
        ensemble.keep(copies)
        for source in ensemble.copies:
            held_out.add(source, self.data, self.is_val)
        tensors = {"weights": ensemble.state_dict(), "held_out": held_out.sums}
        self.loop.checkpoints.save(checkpoint, SavedState({}, tensors))

    def _start(self, ensemble: FoldEnsemble) -> HeldOutEvidence:
        source = ensemble.first
        self.held_out[source.name] = HeldOutEvidence(source, len(self.data.sample))
        return self.held_out[source.name]
