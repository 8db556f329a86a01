"""The gradient of each stage's first step, on one worker or on two."""

import torch
import torch.distributed as dist

from vaeclip.papers.batch_rng import BatchRng
from vaeclip.training.loop import Loop, descend
from vaeclip.training.process_group import ProcessGroup


def first_gradients(train, team):
    found = {}

    class OneStep(Loop):
        def fit(self, stage):
            batch = {
                name: values[: stage.batch_size]
                for name, values in stage.plan(torch.Generator().manual_seed(0)).items()
            }
            size = len(next(iter(batch.values())))
            optimizer = torch.optim.SGD(stage.parameters.values(), 1e-4)
            noise = BatchRng(torch.Generator().manual_seed(1), size, team.share(size))
            descend(team, optimizer, stage.losses(batch, noise, optimizer)["loss"])
            found[stage.name] = torch.cat([p.grad.flatten() for p in stage.parameters.values() if p.grad is not None])
            return [{"stage": stage.name, "epoch": 0, "kept": True}]

    train(OneStep(team))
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
