"""Randomness in training that does not depend on how a batch is shared between workers."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class BatchRng:
    """Draws for the whole global batch, and returns this worker's rows."""

    generator: torch.Generator
    batch_size: int
    rows: slice

    def normal(self, like: Tensor) -> Tensor:
        return torch.randn(self.batch_size, *like.shape[1:], generator=self.generator)[self.rows].to(like)

    def uniform(self, like: Tensor) -> Tensor:
        return torch.rand(self.batch_size, *like.shape[1:], generator=self.generator)[self.rows].to(like)


def dropout(values: Tensor, rate: float, noise: BatchRng | None) -> Tensor:
    return values if noise is None else values * (noise.uniform(values) >= rate) / (1 - rate)
