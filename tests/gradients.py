"""The gradient of each stage's first step, on one worker or on two."""

import torch
import torch.distributed as dist

from vaeclip.papers.batch_rng import BatchRng
from vaeclip.training.loop import Loop, length_of, optimizer_step, rows_of
from vaeclip.training.process_group import ProcessGroup


def first_gradients(train, group):
    found = {}

    class OneStep(Loop):
        def fit(self, stage):
            batch = rows_of(stage.plan_epoch(torch.Generator().manual_seed(0)), slice(stage.batch_size))
            size = length_of(batch)
            optimizer = torch.optim.SGD(stage.parameters.values(), 1e-4)
            rng = BatchRng(torch.Generator().manual_seed(1), size, group.my_rows(size))
            optimizer_step(group, optimizer, stage.losses(batch, rng, optimizer)["loss"])
            found[stage.name] = torch.cat([p.grad.flatten() for p in stage.parameters.values() if p.grad is not None])
            return [{"stage": stage.name, "epoch": 0, "kept": True}]

    train(OneStep(group))
    return found


def on_two_workers(function, given, folder):
    torch.multiprocessing.spawn(_worker, (function, given, folder), nprocs=2)
    first, second = (torch.load(folder / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    return first


def _worker(rank, function, given, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    torch.save(function(given, ProcessGroup(rank, 2)), folder / f"rank{rank}.pt")
