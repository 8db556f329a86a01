"""The one training loop. It knows neither Ray nor what it trains."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vaeclip.errors import VaeclipError
from vaeclip.papers.batch_rng import BatchRng
from vaeclip.training.checkpoints import Checkpoints, Tensors
from vaeclip.training.process_group import ProcessGroup
from vaeclip.training.stage import Record, Stage, StageState

CHECKPOINT_SECONDS = 20.0
_MOST_TIME_SAVING = 0.1  # a whole encoder takes long to write, so its checkpoints come less often


@dataclass
class Loop:
    group: ProcessGroup = field(default_factory=ProcessGroup)
    report: Callable[[Record], None] = lambda record: None  # every worker calls it, for each epoch
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    _next_checkpoint: float = field(default=0.0, init=False)

    def fit(self, stage: Stage) -> list[Record]:
        """Train, or continue, and leave the best weights in place. Returns the epochs, with `kept` on the best."""
        state = StageState(stage)
        if saved := self.checkpoints.load(stage.checkpoint_name):
            state.restore(saved)
        for record in state.progress.history:
            self.report(record)
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS

        while not state.progress.done:
            record = {"stage": stage.name, "fold": stage.fold, "epoch": state.progress.epoch}
            if state.progress.epoch > 0:
                record |= self._train_epoch(state)
            with torch.no_grad():
                record |= stage.validate()
            if not all(math.isfinite(record.get(name, 0)) for name in ("loss", "validation")):
                raise VaeclipError(f"The {stage.name} stage diverged. Lower its learning rate.")
            state.end_epoch(record)
            if state.progress.done:
                self._save(state)
            self.report(record)

        state.load_weights(state.best_weights)
        return [record | {"kept": record["epoch"] == state.progress.best_epoch} for record in state.progress.history]

    def _train_epoch(self, state: StageState) -> dict[str, float]:
        """Returns the mean of each figure over the epoch, and the number of steps."""
        stage, progress = state.stage, state.progress
        state.plan = state.plan or stage.plan_epoch(stage.generator(progress.epoch, step=-1))
        batches = _cut_into_batches(state.plan, stage.batch_size)
        for batch in batches[progress.step :]:
            for name, value in self._step(state, batch, len(batches)).items():
                progress.means[name] = progress.means.get(name, 0.0) + value / len(batches)
            progress.step += 1
            if time.monotonic() > self._next_checkpoint:
                self._save(state)
        return progress.means | {"steps": len(batches)}

    def _step(self, state: StageState, batch: Tensors, steps: int) -> dict[str, float]:
        stage, epoch, step = state.stage, state.progress.epoch, state.progress.step
        state.optimizer.param_groups[0]["lr"] = stage.learning_rate_at(epoch - 1 + step / steps)
        size = length_of(batch)
        rng = BatchRng(stage.generator(epoch, step), size, self.group.my_rows(size))
        figures = stage.losses(batch, rng, state.optimizer)
        optimizer_step(self.group, state.optimizer, figures["loss"])
        totals = self.group.all_reduce(torch.stack(list(figures.values())).detach())
        return dict(zip(figures, totals.tolist()))

    def _save(self, state: StageState) -> None:
        started = time.monotonic()
        self.checkpoints.save(state.stage.checkpoint_name, state.to_save())
        seconds = time.monotonic() - started
        self._next_checkpoint = started + seconds + max(CHECKPOINT_SECONDS, seconds / _MOST_TIME_SAVING)


def optimizer_step(group: ProcessGroup, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One step on the sum of all workers' losses."""
    optimizer.zero_grad()
    loss.backward()
    group.all_reduce_gradients(optimizer.param_groups[0]["params"])
    optimizer.step()


def length_of(examples: Tensors) -> int:
    return len(next(iter(examples.values())))


def rows_of(examples: Tensors, rows: slice) -> Tensors:
    return {name: values[rows] for name, values in examples.items()}


def _cut_into_batches(plan: Tensors, batch_size: int) -> list[Tensors]:
    """The batches differ in size by one at most, so that the last is never tiny."""
    length = length_of(plan)
    steps = math.ceil(length / batch_size)
    return [rows_of(plan, slice(length * step // steps, length * (step + 1) // steps)) for step in range(steps)]
