"""The one training loop. It knows neither Ray nor what it trains, and its checkpoints fit any number of workers."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from vaeclip import storage
from vaeclip.errors import VaeclipError
from vaeclip.papers.batch_rng import BatchRng
from vaeclip.training.process_group import ProcessGroup

Tensors = dict[str, Tensor]
Record = dict[str, Any]  # stage, fold, epoch and that epoch's figures
CHECKPOINT_SECONDS = 20.0


@dataclass
class Stage:
    name: str
    fold: int
    key: str  # a digest of all that the result depends on: a finished stage with the same key is reused
    parameters: Tensors
    plan: Callable[[torch.Generator], Tensors]  # an epoch: tensors of one length, cut into the global batches
    losses: Callable[[Tensors, BatchRng, torch.optim.Optimizer], Tensors]  # this worker's part of "loss" and its terms
    validate: Callable[[], dict[str, float]]  # figures, with "validation" lower for better
    epochs: int
    batch_size: int
    learning_rate: float
    patience: int
    seed: int
    anneal: bool = False
    may_keep_start: bool = False


@dataclass
class Loop:
    team: ProcessGroup = field(default_factory=ProcessGroup)
    report: Callable[[Record], None] = lambda record: None
    scratch: str | None = None  # a folder for checkpoints

    def fit(self, stage: Stage) -> list[Record]:
        """Train, or continue, and leave the best weights in place. Returns the epochs, with `kept` on the best."""
        optimizer = torch.optim.Adam(stage.parameters.values(), stage.learning_rate, fused=True)
        progress, tensors = self.load(stage.key) or ({"epoch": 0, "step": 0, "history": [], "done": False}, {})
        _assign(stage.parameters, _under("now/", tensors))
        _restore_optimizer(optimizer, tensors)
        best, plan, history = _under("best/", tensors), _under("plan/", tensors), progress["history"]
        for record in history:
            self.report(record)
        due = time.monotonic() + CHECKPOINT_SECONDS

        while not progress["done"]:
            record = {"stage": stage.name, "fold": stage.fold, "epoch": progress["epoch"]}
            if progress["epoch"]:
                plan = plan or stage.plan(_generator(stage, progress["epoch"], -1))
                rows = len(next(iter(plan.values())))
                steps = math.ceil(rows / stage.batch_size)
                sums = progress["sums"] = defaultdict(float, progress["sums"] if progress["step"] else {})
                for step in range(progress["step"], steps):
                    batch = {
                        name: values[rows * step // steps : rows * (step + 1) // steps] for name, values in plan.items()
                    }
                    for name, value in self._step(stage, optimizer, batch, progress["epoch"], step, steps).items():
                        sums[name] += value / steps
                    progress["step"] = step + 1
                    if (now := time.monotonic()) > due:
                        state = {"now/": stage.parameters, "best/": best, "plan/": plan} | _optimizer_state(optimizer)
                        self.save(stage.key, progress, state)
                        # A whole encoder takes long to write, and must not spend its time on that.
                        due = time.monotonic() + max(CHECKPOINT_SECONDS, 10 * (time.monotonic() - now))
                record |= sums | {"steps": steps}
            if progress["epoch"] or stage.may_keep_start:
                with torch.no_grad():
                    record |= stage.validate()
                if not all(math.isfinite(record.get(name, 0)) for name in ("loss", "validation")):
                    raise VaeclipError(f"The {stage.name} stage diverged. Lower its learning rate.")
                if not stage.patience or all(record["validation"] < earlier["validation"] for earlier in history):
                    best = {name: values.detach().clone() for name, values in stage.parameters.items()}
                    progress["best"] = progress["epoch"]
                history.append(record)
                self.report(record)
                progress["done"] = (
                    progress["epoch"] == stage.epochs or 0 < stage.patience <= progress["epoch"] - progress["best"]
                )
            plan, progress["step"] = {}, 0
            progress["epoch"] += 1
            if progress["done"]:
                self.save(stage.key, progress, {"best/": best})

        _assign(stage.parameters, best)
        return [record | {"kept": record["epoch"] == progress["best"]} for record in history]

    def _step(
        self, stage: Stage, optimizer: torch.optim.Optimizer, batch: Tensors, epoch: int, step: int, steps: int
    ) -> dict[str, float]:
        if stage.anneal:
            done = (epoch - 1 + step / steps) / stage.epochs
            optimizer.param_groups[0]["lr"] = stage.learning_rate * (1 + math.cos(math.pi * done)) / 2
        size = len(next(iter(batch.values())))
        losses = stage.losses(batch, BatchRng(_generator(stage, epoch, step), size, self.team.share(size)), optimizer)
        descend(self.team, optimizer, losses["loss"])
        return dict(zip(losses, self.team.sum(torch.stack(list(losses.values())).detach()).tolist()))

    def save(self, key: str, progress: dict[str, Any], groups: dict[str, Tensors]) -> None:
        if self.scratch and self.team.rank == 0:
            tensors = {
                prefix + name: values.detach().cpu().contiguous()
                for prefix, group in groups.items()
                for name, values in group.items()
            }
            tensors["progress"] = torch.frombuffer(bytearray(json.dumps(progress).encode()), dtype=torch.uint8)
            tensors["checksum"] = _checksum(tensors)
            storage.write(f"{self.scratch}/{key}.safetensors", safetensors.torch.save(tensors))

    def load(self, key: str) -> tuple[dict[str, Any], Tensors] | None:
        url = f"{self.scratch}/{key}.safetensors"
        content = self.scratch and self.team.once(lambda: storage.read(url) if storage.info(url) else None)
        if not content:
            return None
        # A damaged checkpoint counts as none, and its stage starts again.
        try:
            tensors = safetensors.torch.load(content)
        except safetensors.SafetensorError:
            return None
        if not torch.equal(tensors.pop("checksum", torch.zeros(0, dtype=torch.uint8)), _checksum(tensors)):
            return None
        return json.loads(tensors.pop("progress").numpy().tobytes()), tensors


def descend(team: ProcessGroup, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One step down the sum of all workers' losses."""
    optimizer.zero_grad()
    loss.backward()
    team.sum_gradients(optimizer.param_groups[0]["params"])
    optimizer.step()


def _checksum(tensors: Tensors) -> Tensor:
    each = {name: storage.checksum(values.flatten().view(torch.uint8).numpy().data) for name, values in tensors.items()}
    return torch.tensor(list(storage.digest(each).encode()), dtype=torch.uint8)


def _generator(stage: Stage, epoch: int, step: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(storage.digest(stage.seed, stage.name, stage.fold, epoch, step)[:15], 16))


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): values for name, values in tensors.items() if name.startswith(prefix)}


@torch.no_grad()
def _assign(parameters: Tensors, values: Tensors) -> None:
    for name, value in values.items():
        parameters[name].copy_(value)


def _optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensors]:
    return {f"adam/{index}/": state for index, state in optimizer.state_dict()["state"].items()}


def _restore_optimizer(optimizer: torch.optim.Optimizer, tensors: Tensors) -> None:
    states = {index: _under(f"adam/{index}/", tensors) for index in range(len(optimizer.param_groups[0]["params"]))}
    optimizer.load_state_dict(
        optimizer.state_dict() | {"state": {index: state for index, state in states.items() if state}}
    )
