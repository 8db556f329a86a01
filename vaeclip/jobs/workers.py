"""Run the training loop on Ray Train workers, or in this process when the job is small.

The loop keeps its own checkpoints in a scratch folder, so a restarted group of any size continues from them. The
first worker also leaves its reports there, for the driver to show and to log.
"""

import json
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vaeclip import storage
from vaeclip.errors import VaeclipError
from vaeclip.jobs import cluster
from vaeclip.settings import JobSettings
from vaeclip.training.loop import Loop, Record
from vaeclip.training.process_group import ProcessGroup

RESTARTS = 5
_POLL_SECONDS = 0.5
Work = Callable[[Loop], Any]  # the first worker's return value must be JSON


class _Stopped(Exception):
    pass


@dataclass(frozen=True)
class WorkerResources:
    size: int
    cpus: int  # for each worker
    device: str

    @classmethod
    def of(cls, settings: JobSettings, cpu_hungry: bool = False) -> "WorkerResources":
        """On a cluster a worker asks for little, so that it fits on whatever nodes are left."""
        capacity, size = cluster.Capacity.now(), settings.workers or 1
        device = capacity.device(settings.device)
        available = capacity.gpus if device == "cuda" else capacity.cpus
        if size > available and not cluster.on_cluster():
            raise VaeclipError(
                f"--workers {size} is more than this machine's {available} {'GPUs' if device == 'cuda' else 'CPUs'}."
            )
        roomy = device == "cpu" and (cpu_hungry or not cluster.on_cluster())
        return cls(size, max(1, min(capacity.cpus // size, capacity.smallest_node)) if roomy else 1, device)


def train_on(crew: WorkerResources, work: Work, scratch: str, report: Callable[[Record], None]) -> Any:
    """If `report` raises, the workers stop at their next epoch."""
    import ray.train
    from ray.train.torch import TorchTrainer

    from vaeclip.jobs.private_train import PrivateTrainer

    mailbox = f"{scratch}/runs/{uuid.uuid4().hex}"
    filesystem, path = ray_storage(mailbox)
    trainer = (TorchTrainer if cluster.on_cluster() else PrivateTrainer)(
        lambda: _work(work, scratch, mailbox),
        scaling_config=ray.train.ScalingConfig(
            num_workers=crew.size,
            use_gpu=crew.device == "cuda",
            resources_per_worker={"CPU": crew.cpus} | ({"GPU": 1} if crew.device == "cuda" else {}),
        ),
        run_config=ray.train.RunConfig(
            name="ray",
            storage_path=path,
            storage_filesystem=filesystem,
            failure_config=ray.train.FailureConfig(RESTARTS),
        ),
    )
    failures: list[BaseException] = []

    def fit() -> None:
        try:
            trainer.fit()
        except Exception as error:
            failures.append(error)

    # Off the main thread, Ray Train installs no handler that would turn Ctrl-C into exit code 0.
    thread = threading.Thread(target=fit, daemon=True)
    thread.start()
    shown, running = 0, True
    try:
        while running:
            thread.join(_POLL_SECONDS)
            running = thread.is_alive()
            for record in (_read(f"{mailbox}/reports") or [])[shown:]:
                report(record)
                shown += 1
    except BaseException:
        storage.write(f"{mailbox}/stop", b"")
        raise
    if message := _read(f"{mailbox}/error"):
        raise VaeclipError(message)
    if failures:
        raise failures[0]
    return _read(f"{mailbox}/result")


def train_anywhere(
    settings: JobSettings,
    here: bool,
    work: Work,
    scratch: str,
    report: Callable[[Record], None],
    cpu_hungry: bool = False,
) -> Any:
    if here:
        return work(Loop(ProcessGroup(device=cluster.local_device(settings.device)), report, scratch))
    return train_on(WorkerResources.of(settings, cpu_hungry), work, scratch, report)


def ray_storage(url: str) -> tuple[Any, str]:
    """Ray would resolve a URL with pyarrow, which knows neither fsspec's settings nor all of its protocols."""
    from pyarrow.fs import FSSpecHandler, PyFileSystem

    filesystem, path = storage.filesystem(url)
    return None if storage.is_local(url) else PyFileSystem(FSSpecHandler(filesystem)), path


def _work(work: Work, scratch: str, mailbox: str) -> None:
    import ray.train.torch

    if storage.info(f"{mailbox}/error"):  # a user's error is not cured by a restart
        return
    context = ray.train.get_context()
    team = ProcessGroup(context.get_world_rank(), context.get_world_size(), str(ray.train.torch.get_device()))
    records: list[Record] = []

    def post() -> bool:
        storage.write_json(f"{mailbox}/reports", records)
        return storage.info(f"{mailbox}/stop") is not None

    def report(record: Record) -> None:
        records.append(record)
        if team.once(post):
            raise _Stopped

    try:
        result = work(Loop(team, report, scratch))
    except _Stopped:
        return
    except VaeclipError as error:
        storage.write_json(f"{mailbox}/error", str(error))
        raise
    if team.rank == 0:
        storage.write_json(f"{mailbox}/result", result)


def _read(url: str) -> Any:
    try:
        return json.loads(storage.read(url))
    except FileNotFoundError:
        return None
