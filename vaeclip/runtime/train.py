"""Run the training loop on Ray Train workers, or in this process.

The loop keeps its checkpoints in the job's own folder, so a group of any size continues from them. Workers report their
epochs and checkpoints with `ray.train.report`. See `train_reports` for how those reach the driver.
"""

import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vaeclip.errors import VaeclipError
from vaeclip.runtime import ray_internals, session
from vaeclip.runtime.capacity import Capacity
from vaeclip.runtime.placement import Placement
from vaeclip.runtime.settings import RuntimeSettings
from vaeclip.training.checkpoints import Checkpoints
from vaeclip.training.loop import Loop
from vaeclip.training.process_group import ProcessGroup
from vaeclip.training.stage import Record

RESTARTS = 5


@dataclass(frozen=True, kw_only=True)
class Training:
    work: Callable[[Loop], Any]  # every worker calls it, and the first one's result is returned
    checkpoints: str  # a folder
    report: Callable[[Record], None]  # called in this process, once for each epoch. If it raises, training stops.
    callbacks: Sequence[Any] = ()  # the user's own `ray.train.UserCallback`s


@dataclass(frozen=True, kw_only=True)
class WorkerResources:
    workers: int
    cpus: int  # for each
    gpus: int

    @classmethod
    def of(cls, settings: RuntimeSettings, needs_many_cpus: bool = False) -> "WorkerResources":
        """On a cluster a worker asks for one CPU unless it needs many, so that it fits on whatever nodes are left."""
        capacity, workers = Capacity.of_ray(), settings.workers or 1
        gpus = int(capacity.device(settings.device) == "cuda")
        available = capacity.room_for(1, gpus)
        if workers > available and not session.on_cluster():
            kind = "GPUs" if gpus else "CPUs"
            raise VaeclipError(f"--workers {workers} is more than this machine's {available} {kind}.")
        cpus = 1
        if not gpus and (needs_many_cpus or not session.on_cluster()):
            cpus = max(1, min(capacity.cpus // workers, capacity.smallest_node))
        return cls(workers=workers, cpus=cpus, gpus=gpus)


def run_training(training: Training, placement: Placement, needs_many_cpus: bool = False) -> Any:
    if placement.on_ray:
        return train_on_ray(training, WorkerResources.of(placement.settings, needs_many_cpus))
    return train_here(training, Capacity.of_this_process().device(placement.settings.device))


def train_here(training: Training, device: str = "cpu") -> Any:
    return training.work(Loop(ProcessGroup(device=device), training.report, Checkpoints(training.checkpoints)))


def train_on_ray(training: Training, resources: WorkerResources) -> Any:
    import ray.train
    from ray.train.torch import TorchTrainer

    from vaeclip.runtime.train_reports import ForwardReports, ReportQueue

    outcome: dict[str, Any] = {}
    with ReportQueue() as queue:
        work, checkpoints = training.work, training.checkpoints  # `report` must stay in this process
        trainer = (TorchTrainer if session.on_cluster() else ray_internals.loopback_trainer)(
            lambda: _work_in_worker(work, checkpoints, queue),
            scaling_config=ray.train.ScalingConfig(
                num_workers=resources.workers,
                use_gpu=resources.gpus > 0,
                resources_per_worker={"CPU": resources.cpus} | ({"GPU": 1} if resources.gpus else {}),
            ),
            run_config=ray.train.RunConfig(
                name=f"vaeclip-{uuid.uuid4().hex}",
                failure_config=ray.train.FailureConfig(RESTARTS),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
                callbacks=[ForwardReports(queue), *training.callbacks],
                **session.ray_storage(f"{checkpoints}/runs"),
            ),
        )

        def fit() -> None:
            try:
                outcome["result"] = trainer.fit().return_value
            except Exception as error:
                outcome["error"] = error
            finally:
                queue.finish()

        # Off the main thread, Ray Train installs no handler that would turn Ctrl-C into exit code 0.
        thread = threading.Thread(target=fit, daemon=True)
        thread.start()
        user_error = queue.relay(training.report)
    thread.join()
    if error := user_error or outcome.get("error"):
        raise error
    return outcome["result"]


def _work_in_worker(work: Callable[[Loop], Any], checkpoints: str, queue: Any) -> Any:
    import ray.train.torch

    from vaeclip.runtime.train_reports import DriverGone, Reporter

    context = ray.train.get_context()
    group = ProcessGroup(context.get_world_rank(), context.get_world_size(), str(ray.train.torch.get_device()))
    reporter = Reporter(group, queue)
    try:
        reporter.check_driver()
        result = work(Loop(group, reporter.add_epoch, Checkpoints(checkpoints, group, reporter.add_checkpoint)))
        reporter.send()
        return result
    except DriverGone:
        return None
    except VaeclipError as error:
        # It is raised too, since the other workers may be waiting for this one. By the time that Ray Train has
        # restarted them, the driver has stopped listening, and so they end at once.
        queue.put(error)
        raise
