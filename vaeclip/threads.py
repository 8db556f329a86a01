"""Work on several threads of this process."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_COMPUTING = 8  # more would only wait for the interpreter's lock


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(
    function: Callable[[T], R], items: Iterable[T], threads: int, prepare: Callable[[], None] | None = None
) -> Iterator[R]:
    """`map` on several threads. It stays only a few items ahead of its reader, so that memory is bounded."""
    running: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads, initializer=prepare) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def map_on_cores(function: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> list[R]:
    """`map`, with one item a core. On small matrices, that is faster than torch's and NumPy's own threads."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"), ExitStack() as after:
        prepare = None
        if torch := sys.modules.get("torch"):
            # What one thread sets becomes the default for threads that start later, so it is put back afterwards.
            after.callback(torch.set_num_threads, torch.get_num_threads())
            prepare = partial(torch.set_num_threads, 1)
        return list(map_in_order(function, items, threads or min(cores(), _MOST_COMPUTING), prepare))
