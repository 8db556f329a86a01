"""Join the cluster that a job was submitted to or start a private Ray, and spread shards over it."""

import logging
import os
import pickle
import secrets
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from vaeclip import NO_TELEMETRY, cache, storage
from vaeclip.errors import VaeclipError
from vaeclip.manifest import WORK
from vaeclip.runtime import console
from vaeclip.settings import JobSettings
from vaeclip.threads import cores

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_WORKER_ENVIRONMENT = NO_TELEMETRY | {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # each report waits for the controller's next poll
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "900",  # a cloud node takes minutes to boot
}
_PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's one switch for listening on loopback only
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
_PRIVATE_MARK = "VAECLIP_PRIVATE_RAY"  # in the environment of the workers of a private Ray
_HEAD_SECONDS = 20.0
_private_node: str | None = None


def on_cluster() -> bool:
    """Whether there is a Ray that we did not start."""
    if node := this_node():
        return _PRIVATE_MARK not in os.environ and node != _private_node
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def this_node() -> str | None:
    """Ray's id of this node, to trace a part back to the machine that made it."""
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().get_node_id() if ray is not None and ray.is_initialized() else None


def stays_here(settings: JobSettings, small: bool) -> bool:
    """Starting Ray takes longer than a small job does."""
    return settings.workers == 0 or (small and settings.workers is None and not on_cluster())


def connect(out: str | None = None, *inputs: str) -> "Shared":
    """Make sure that Ray runs, and that every node sees these. A private Ray lives until this process ends."""
    global _private_node
    for name, value in _WORKER_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import ray

    captured = console.log_file is not None
    options = {"log_to_driver": captured, "logging_level": logging.INFO if captured else logging.ERROR}
    if not ray.is_initialized() and on_cluster():
        try:
            _wait_for_head(os.environ["RAY_ADDRESS"])
            ray.init(**options)
        except (OSError, ValueError) as error:
            raise VaeclipError(f"Cannot reach the Ray cluster at RAY_ADDRESS: {error}") from None
    elif not ray.is_initialized():
        if "RAY_AUTH_TOKEN_PATH" not in os.environ and not cache.can_write_in(Path.home() / ".ray"):
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Ray would fail to save one there
        # With no dashboard, the API server's only task is usage statistics, for which it asks the cloud metadata
        # addresses even when they are switched off.
        with (
            mock.patch.dict(os.environ, _PRIVATE_ENVIRONMENT | {_PRIVATE_MARK: "1"}),
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            ray.init("local", include_dashboard=False, **options)
        _private_node = this_node()
    return Shared.check_everywhere(out, inputs) if on_cluster() else Shared({})


def _wait_for_head(address: str) -> None:
    """Ray itself would try a wrong address for minutes, in silence."""
    from ray._private.services import canonicalize_bootstrap_address

    if "://" in address:  # Ray's client has its own time limit
        return
    host, _, port = str(canonicalize_bootstrap_address(address)).rpartition(":")
    deadline = time.monotonic() + _HEAD_SECONDS
    while True:
        try:
            return socket.create_connection((host.strip("[]"), int(port)), _HEAD_SECONDS).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConnectionError(f"nothing answers at {host}:{port} ({error}).") from None
            time.sleep(0.5)


def _nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


@dataclass(frozen=True)
class Shared:
    """The local paths that a job's workers must see, each with a file that shows that they do."""

    proofs: dict[str, str]

    @classmethod
    def check_everywhere(cls, out: str | None, inputs: Sequence[str]) -> "Shared":
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        proofs = {url: url for url in inputs if storage.is_local(url)}
        if marked := out and storage.is_local(out):
            # A folder of the same name on another disk would pass a test of existence. Publishing removes the mark.
            proofs[str(out)] = f"{out}/{WORK}/proof-{uuid.uuid4().hex}"
            storage.write(proofs[str(out)], b"")
        shared, nodes = cls(proofs), _nodes()
        places: list[dict[str, Any]] = [
            {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)}
            for node in nodes
            if node["NodeID"] != this_node()
        ]
        if not any(node["Resources"].get("CPU") for node in nodes):
            places.append({"num_cpus": 1})  # the first worker that the autoscaler starts
        probe = ray.remote(lambda: shared.refusal())
        for refusal in filter(None, ray.get([probe.options(**place).remote() for place in places if proofs])):
            if marked:
                storage.remove_file(proofs[str(out)])
            raise refusal
        return shared

    def refusal(self) -> VaeclipError | None:
        for path, proof in self.proofs.items():
            if not os.path.exists(proof):
                return VaeclipError(
                    f"The node {socket.gethostname()} cannot see {path}. Use object storage or a shared mount."
                )
        return None


@dataclass(frozen=True)
class Capacity:
    cpus: int
    gpus: int
    smallest_node: int  # CPUs
    can_add_gpus: bool

    @classmethod
    def now(cls) -> "Capacity":
        import ray

        nodes = [node["Resources"] for node in _nodes()]
        config = ray._private.state.state.get_cluster_config() if on_cluster() else None
        groups = [dict(group.resources) for group in getattr(config, "node_group_configs", ()) if group.max_count]
        return cls(
            int(sum(node.get("CPU", 0) for node in nodes)),
            int(sum(node.get("GPU", 0) for node in nodes)),
            int(min((node["CPU"] for node in nodes + groups if node.get("CPU", 0) >= 1), default=1)),
            any(group.get("GPU") for group in groups),
        )

    def device(self, asked: str) -> str:
        if asked == "cuda" and not self.gpus and not on_cluster():
            raise VaeclipError("--device cuda was asked for, but this machine has no GPU.")
        return asked if asked != "auto" else "cuda" if self.gpus or self.can_add_gpus else "cpu"


def local_device(asked: str) -> str:
    import torch

    return Capacity(cores(), torch.cuda.device_count(), cores(), False).device(asked)


@dataclass(frozen=True)
class Pool:
    """Actors that each build a worker once and then call it on task after task."""

    build: Callable[[], Callable[[Any], Any]]
    cpus: int = 1
    gpus: int = 0
    size: int | None = None  # None: grow with the cluster


class _Actor:
    """Tasks and results cross Ray Data as opaque bytes. So does a user's error, which would else be retried."""

    def __init__(self, build: Callable[[], Callable[[Any], Any]], shared: Shared) -> None:
        self.build, self.refusal = build, shared.refusal()  # this node may have joined after the job began
        self.work: Callable[[Any], Any] | None = None
        self.building = threading.Lock()

    def __call__(self, batch: Any) -> Any:
        import pyarrow as pa

        result = self.refusal or pickle.loads(batch["item"][0].as_buffer())
        if not isinstance(result, VaeclipError):
            try:
                with self.building:
                    self.work = self.work or self.build()
                result = self.work(result)
            except VaeclipError as error:
                result = error
        return pa.table({"item": pa.array([pickle.dumps(result)], pa.large_binary())})


def map_tasks(tasks: Sequence[Any], *pools: Pool, on: Shared | None) -> Iterator[Any]:
    """Pass each task through the pools in turn, and yield results as they finish.

    `on` is what `connect` returned, to run on Ray Data, or None to run in this process.
    """
    if not tasks:
        return
    if on is None:
        results: Iterator[Any] = iter(tasks)
        for pool in pools:
            results = map(pool.build(), results)
        yield from results
        return
    import pyarrow as pa
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    if console.log_file is None:
        logging.getLogger("ray.data").setLevel(logging.ERROR)
    capacity = Capacity.now()
    dataset = ray.data.from_blocks([pa.table({"item": [pickle.dumps(task)]}) for task in tasks])
    for pool in pools:
        room = capacity.gpus // pool.gpus if pool.gpus else capacity.cpus // pool.cpus
        first = max(1, min(pool.size or room, room, len(tasks)))
        most = min(pool.size or len(tasks), len(tasks)) if on_cluster() else first
        # While one shard has the GPU, others are received, tokenised and written.
        calls = 3 if pool.gpus else 1
        dataset = dataset.map_batches(
            _Actor,
            fn_constructor_args=(pool.build, on),
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                min_size=1,
                initial_size=first,
                max_size=most,
                max_tasks_in_flight_per_actor=calls + 1,
                max_concurrent_calls_per_actor=calls,
                enable_true_multi_threading=calls > 1,
            ),
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
        )
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for item in batch["item"]:
            if isinstance(result := pickle.loads(item.as_buffer()), VaeclipError):
                raise result
            yield result
