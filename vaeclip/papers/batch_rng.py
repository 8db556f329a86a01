"""Randomness in training that does not depend on how a batch is shared between workers."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class BatchRng:
    """Draws numbers for the whole global batch, and returns this worker's rows."""

    generator: torch.Generator
    batch_size: int
    rows: slice

    def normal(self, like: Tensor) -> Tensor:
        return torch.randn(self.batch_size, *like.shape[1:], generator=self.generator)[self.rows].to(like)

    def uniform(self, like: Tensor) -> Tensor:
        return torch.rand(self.batch_size, *like.shape[1:], generator=self.generator)[self.rows].to(like)


def dropout(values: Tensor, rate: float, rng: BatchRng | None) -> Tensor:
    """Outside training there is no `rng`, and nothing is dropped."""
    if rng is None:
        return values
    is_kept = rng.uniform(values) >= rate
    return values * is_kept / (1 - rate)
