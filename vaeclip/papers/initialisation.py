"""Starting weights that follow from the seed and the fold alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int, fold: int) -> Iterator[None]:
    """Seed torch's global generator, and put the caller's own state back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(100 * seed + fold)
        yield


def draw_seed() -> int:
    return int(torch.randint(2**31, ()))
