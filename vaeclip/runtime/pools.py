"""Pools of workers that each set something up once and then take task after task, on Ray Data or in this process."""

import logging
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from vaeclip.errors import VaeclipError
from vaeclip.runtime import capture, session
from vaeclip.runtime.capacity import Capacity
from vaeclip.runtime.placement import MOST_CORES_A_WORKER, Placement
from vaeclip.runtime.shared_paths import SharedPaths
from vaeclip.threads import cores

T = TypeVar("T")
Worker = Callable[[Any], Any]  # a task -> its result

_CALLS_AT_ONCE_ON_A_GPU = 3  # while one task has the GPU, others are received, tokenised and written
_MOST_PARTS_A_TASK = 8


@dataclass(frozen=True)
class Pool:
    build: Callable[[], Worker]
    cpus: int = 1
    gpus: int = 0
    size: int | None = None  # None grows with the cluster


def encoder_pool(build: Callable[[str, int], Worker], placement: Placement) -> Pool:
    """Workers that hold an encoder: one a GPU, or one for every few cores. `build` takes the device and the threads."""
    capacity = Capacity.of_ray() if placement.on_ray else Capacity.of_this_process()
    device = capacity.device(placement.settings.device)
    if placement.on_ray and device == "cuda":
        # These reserve no CPU, so that decoders, however many, cannot crowd them out.
        return Pool(partial(build, "cuda", 1), cpus=0, gpus=1, size=placement.settings.workers)
    return threaded_pool(partial(build, device), placement)


def threaded_pool(build: Callable[[int], Worker], placement: Placement) -> Pool:
    """Workers whose threads share something large, such as weights or an index. `build` takes the threads."""
    if not placement.on_ray:
        return Pool(partial(build, cores()))
    capacity, workers = Capacity.of_ray(), placement.settings.workers
    node = capacity.smallest_node
    most = min(MOST_CORES_A_WORKER, node, capacity.cpus // (workers or 1))
    # Take the number that leaves the fewest of a node's cores idle.
    threads = min(range(most, 1, -1), key=lambda threads: node % threads, default=1)
    return Pool(partial(build, threads), cpus=threads, size=workers)


def in_bundles(parts: list[T], placement: Placement) -> list[list[T]]:
    """Parts that are quick to do, several to a task. On Ray there are still enough tasks to keep all workers busy."""
    size = min(_MOST_PARTS_A_TASK, 1 + len(parts) // 16) if placement.on_ray else 2 * _MOST_PARTS_A_TASK
    return [parts[start : start + size] for start in range(0, len(parts), size)]


def map_tasks(tasks: Sequence[Any], *pools: Pool, placement: Placement) -> Iterator[Any]:
    """Pass each task through the pools in turn, and yield the results as they finish."""
    if not tasks:
        return iter(())
    if placement.on_ray:
        return _map_on_ray_data(tasks, pools, placement.shared_paths)
    results: Iterator[Any] = iter(tasks)
    for pool in pools:
        results = map(pool.build(), results)
    return results


def _map_on_ray_data(tasks: Sequence[Any], pools: Sequence[Pool], shared_paths: SharedPaths) -> Iterator[Any]:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    if capture.log_file is None:
        logging.getLogger("ray.data").setLevel(logging.ERROR)

    capacity = Capacity.of_ray()
    dataset = ray.data.from_blocks([_as_block(task) for task in tasks])
    for pool in pools:
        dataset = dataset.map_batches(
            _Actor,
            fn_constructor_args=(pool.build, shared_paths),
            batch_size=1,
            batch_format="pyarrow",
            compute=_actor_pool(pool, capacity, len(tasks)),
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
        )
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for result in _from_block(batch):
            if isinstance(result, VaeclipError):
                raise result
            yield result


def _actor_pool(pool: Pool, capacity: Capacity, tasks: int) -> Any:
    import ray.data

    wanted = min(pool.size or tasks, tasks)
    at_first = max(1, min(wanted, capacity.room_for(pool.cpus, pool.gpus)))
    calls = _CALLS_AT_ONCE_ON_A_GPU if pool.gpus else 1
    return ray.data.ActorPoolStrategy(
        min_size=1,
        initial_size=at_first,
        max_size=wanted if session.on_cluster() else at_first,
        max_tasks_in_flight_per_actor=calls + 1,
        max_concurrent_calls_per_actor=calls,
        enable_true_multi_threading=calls > 1,
    )


class _Actor:
    """A user's error travels on as a result, because Ray Data would retry the task if it were raised."""

    def __init__(self, build: Callable[[], Worker], shared_paths: SharedPaths) -> None:
        self.build = build
        self.refusal = shared_paths.refusal()  # this node may have joined after the job began
        self.worker: Worker | None = None
        self.building = threading.Lock()

    def __call__(self, block: Any) -> Any:
        (task,) = _from_block(block)
        return _as_block(self.refusal or self._result_of(task))

    def _result_of(self, task: Any) -> Any:
        if isinstance(task, VaeclipError):  # from an earlier pool
            return task
        try:
            with self.building:
                self.worker = self.worker or self.build()
            return self.worker(task)
        except VaeclipError as error:
            return error


def _as_block(item: Any) -> Any:
    """Tasks and results cross Ray Data as opaque bytes."""
    import pyarrow as pa

    return pa.table({"item": pa.array([pickle.dumps(item)], pa.large_binary())})


def _from_block(block: Any) -> list[Any]:
    return [pickle.loads(item.as_buffer()) for item in block["item"]]
