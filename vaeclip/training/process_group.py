"""The workers of one training job. They hold the same weights, and each takes a slice of every global batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class _AllReduce(torch.autograd.Function):
    """The sum over all workers. Its gradient is the sum of their gradients."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.forward(context, gradient)


@dataclass(frozen=True)
class ProcessGroup:
    """torch.distributed's collectives, which do nothing when there is one worker."""

    rank: int = 0
    size: int = 1
    device: str = "cpu"

    def my_rows(self, n: int) -> slice:
        """This worker's slice of n rows. It is empty for some workers when n is small."""
        return slice(n * self.rank // self.size, n * (self.rank + 1) // self.size)

    def all_reduce(self, values: Tensor) -> Tensor:
        return values if self.size == 1 else _AllReduce.apply(values.to(self.device)).to(values.device)

    def all_gather(self, mine: Tensor, n: int) -> Tensor:
        """All n rows, from each worker's slice. Gradients flow back to the worker that made a row."""
        if self.size == 1:
            return mine
        rows = self.my_rows(n)
        before = mine.new_zeros(rows.start, *mine.shape[1:])
        after = mine.new_zeros(n - rows.stop, *mine.shape[1:])
        return self.all_reduce(torch.cat([before, mine, after]))

    def all_reduce_gradients(self, parameters: Iterable[Tensor]) -> None:
        if self.size == 1:
            return
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        total = self.all_reduce(torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, summed in zip(gradients, total.split([gradient.numel() for gradient in gradients])):
            gradient.copy_(summed.view_as(gradient))

    def broadcast(self, compute: Callable[[], T], source: int = 0) -> T:
        """One worker computes the value and sends it to the others, so that all hold exactly the same."""
        box = [compute() if self.rank == source else None]
        if self.size > 1:
            dist.broadcast_object_list(box, source)
        return cast(T, box[0])
