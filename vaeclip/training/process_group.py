"""The workers of one training job. They hold the same weights and each takes a slice of every global batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Sum.forward(context, gradient)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    device: str = "cpu"

    def share(self, n: int) -> slice:
        """This worker's part of n things. It is empty for some workers when n is small."""
        return slice(n * self.rank // self.size, n * (self.rank + 1) // self.size)

    def sum(self, values: Tensor) -> Tensor:
        return values if self.size == 1 else _Sum.apply(values.to(self.device)).to(values.device)

    def gather(self, mine: Tensor, n: int) -> Tensor:
        """All n rows from each worker's share. Gradients flow back to the worker that made a row."""
        if self.size == 1:
            return mine
        rows = self.share(n)
        before, after = (mine.new_zeros(length, *mine.shape[1:]) for length in (rows.start, n - rows.stop))
        return self.sum(torch.cat([before, mine, after]))

    def sum_gradients(self, parameters: Iterable[Tensor]) -> None:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if self.size > 1:
            total = self.sum(torch.cat([gradient.flatten() for gradient in gradients]))
            for gradient, summed in zip(gradients, total.split([gradient.numel() for gradient in gradients])):
                gradient.copy_(summed.view_as(gradient))

    def once(self, compute: Callable[[], T]) -> T:
        """Computed by the first worker and sent to the others, so that all hold exactly the same."""
        box = [compute() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]  # type: ignore[return-value]
