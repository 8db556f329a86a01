"""One stage of training: what it optimises, and how far it has got."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from vaeclip import hashing
from vaeclip.papers.batch_rng import BatchRng
from vaeclip.training.checkpoints import SavedState, Tensors

Record = dict[str, Any]  # the stage, the fold, the epoch, and that epoch's figures


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    fold: int
    checkpoint_name: str
    parameters: Tensors
    # An epoch's examples, as tensors of one length. The loop cuts them into the global batches.
    plan_epoch: Callable[[torch.Generator], Tensors]
    # This worker's share of "loss" for a global batch, and of any other figures to report.
    losses: Callable[[Tensors, BatchRng, torch.optim.Optimizer], Tensors]
    # Figures on validation data. The one called "validation" is lower for better.
    validate: Callable[[], dict[str, float]]
    epochs: int
    batch_size: int
    learning_rate: float
    patience: int  # 0 runs every epoch, and keeps the last
    seed: int
    cosine_decay: bool = False
    may_keep_start: bool = False  # the starting weights compete, as epoch 0

    def generator(self, epoch: int, step: int) -> torch.Generator:
        """Each step has a seed of its own, so a resumed run draws what an unbroken one would."""
        digest = hashing.digest(self.seed, self.name, self.fold, epoch, step)
        return torch.Generator().manual_seed(int(digest[:15], 16))

    def learning_rate_at(self, epochs_done: float) -> float:
        if not self.cosine_decay:
            return self.learning_rate
        return self.learning_rate * (1 + math.cos(math.pi * epochs_done / self.epochs)) / 2


@dataclass
class Progress:
    epoch: int  # the one under way
    step: int = 0  # steps done in it
    means: dict[str, float] = field(default_factory=dict)  # of its figures, so far
    history: list[Record] = field(default_factory=list)
    best_epoch: int = 0
    done: bool = False


class StageState:
    """All that a checkpoint must hold to continue a stage."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.progress = Progress(epoch=0 if stage.may_keep_start else 1)
        self.optimizer = torch.optim.Adam(stage.parameters.values(), stage.learning_rate, fused=True)
        self.plan: Tensors = {}  # of the epoch under way
        self.best_weights: Tensors = {}

    def end_epoch(self, record: Record) -> None:
        """Keep the weights if they are the best so far, and decide whether to stop."""
        stage, progress = self.stage, self.progress
        is_best = all(record["validation"] < earlier["validation"] for earlier in progress.history)
        if is_best or not stage.patience:
            self.best_weights = {name: values.detach().clone() for name, values in stage.parameters.items()}
            progress.best_epoch = progress.epoch
        progress.history.append(record)
        has_stalled = stage.patience > 0 and progress.epoch - progress.best_epoch >= stage.patience
        progress.done = has_stalled or progress.epoch == stage.epochs
        progress.epoch += 1
        progress.step, progress.means, self.plan = 0, {}, {}

    @torch.no_grad()
    def load_weights(self, weights: Tensors) -> None:
        for name, values in weights.items():
            self.stage.parameters[name].copy_(values)

    def to_save(self) -> SavedState:
        """A finished stage needs only its best weights."""
        tensors = {"best": self.best_weights}
        if not self.progress.done:
            tensors |= {"weights": self.stage.parameters, "plan": self.plan}
            tensors |= {f"adam{index}": moments for index, moments in self.optimizer.state_dict()["state"].items()}
        return SavedState(asdict(self.progress), tensors)

    def restore(self, saved: SavedState) -> None:
        self.progress = Progress(**saved.progress)
        self.best_weights, self.plan = saved.tensors.get("best", {}), saved.tensors.get("plan", {})
        self.load_weights(saved.tensors.get("weights", {}))
        moments = {
            int(section.removeprefix("adam")): tensors
            for section, tensors in saved.tensors.items()
            if section.startswith("adam")
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
