"""How epochs get from Ray Train's workers to the driver, which shows them and logs them to MLflow.

A worker calls `ray.train.report`. Ray Train hands the report to the run's callbacks, in its controller. One of those
puts it on a queue that the driver reads.
"""

import json
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import ray.train
from ray.exceptions import RayActorError
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vaeclip.errors import VaeclipError, redact
from vaeclip.runtime import session

if TYPE_CHECKING:
    from vaeclip.training.process_group import ProcessGroup
    from vaeclip.training.stage import Record

POINTER_FILE = "checkpoint.json"
# A report holds the workers up until the controller's next poll. So epochs that are quicker than this share one.
_SECONDS_BETWEEN_REPORTS = 1.0


class DriverGone(Exception):
    """The driver no longer wants the result, as after Ctrl-C or when a sweep has stopped the trial."""


class ReportQueue:
    """It lives on the driver's node, for as long as the driver listens."""

    def __init__(self) -> None:
        here = NodeAffinitySchedulingStrategy(session.this_node(), soft=False)
        self.queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        ray.kill(self.queue.actor)

    def put(self, message: dict[str, Any] | VaeclipError | None) -> None:
        with suppress(RayActorError):
            self.queue.put(message)

    def finish(self) -> None:
        self.put(None)

    def is_open(self) -> bool:
        try:
            self.queue.size()
        except RayActorError:
            return False
        return True

    def relay(self, report: "Callable[[Record], None]") -> VaeclipError | None:
        """Pass on each epoch until training ends. Returns the user's error, if one has ended it."""
        relayed = 0
        while isinstance(message := self.queue.get(), dict):
            # Restarted workers report the epochs in their checkpoints again.
            for number, record in enumerate(message["epochs"], message["epochs_before"]):
                if number >= relayed:
                    report(record)
                    relayed = number + 1
        return message


class ForwardReports(ray.train.UserCallback):
    def __init__(self, queue: ReportQueue) -> None:
        self.queue = queue

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        self.queue.put(metrics[0])


class Reporter:
    """A worker's side. Every worker must report equally often, so the first one decides when.

    A report's metrics are those of the latest epoch. `epochs` has the records of all epochs since the last report, and
    `epochs_before` counts the earlier ones. Its checkpoint is a folder with one file, which lists the loop's own.
    """

    def __init__(self, group: "ProcessGroup", queue: ReportQueue) -> None:
        self.group, self.queue = group, queue
        self.epochs: list[Record] = []
        self.epochs_sent = 0
        self.checkpoint_files: dict[str, None] = {}
        self.has_new_checkpoint = False
        self.next_report = 0.0

    def add_checkpoint(self, url: str) -> None:
        self.checkpoint_files[redact(url)] = None
        self.has_new_checkpoint = True

    def add_epoch(self, record: "Record") -> None:
        self.epochs.append(record)
        if self.group.broadcast(lambda: time.monotonic() >= self.next_report):
            self.send()
            self.check_driver()

    def check_driver(self) -> None:
        if not self.group.broadcast(self.queue.is_open):
            raise DriverGone

    def send(self) -> None:
        latest = self.epochs[-1] if self.epochs else {}
        metrics = latest | {"epochs": self.epochs[self.epochs_sent :], "epochs_before": self.epochs_sent}
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if self.has_new_checkpoint:
                Path(folder, POINTER_FILE).write_text(json.dumps({"files": list(self.checkpoint_files)}))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report(metrics, checkpoint)
        self.epochs_sent, self.has_new_checkpoint = len(self.epochs), False
        self.next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
