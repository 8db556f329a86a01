"""Let the workers of a private Ray find each other through a file. torch's TCP store listens on every interface."""

import os
import uuid
from dataclasses import dataclass
from typing import Any

import ray
import torch.distributed as dist
from ray.train.torch import TorchConfig
from ray.train.torch.config import _TorchBackend

from vaeclip.jobs import cluster


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        path = os.path.join(ray._private.worker._global_node.get_session_dir_path(), f"rendezvous-{uuid.uuid4().hex}")
        size = len(worker_group)
        joining = {"backend": backend, "init_method": f"file://{path}", "world_size": size}
        ray.get([worker_group.execute_single_async(rank, _join, joining | {"rank": rank}) for rank in range(size)])


def _join(arguments: dict[str, Any]) -> None:
    dist.init_process_group(**arguments)


@dataclass
class _FileConfig(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _FileBackend


def torch_config() -> TorchConfig:
    return TorchConfig() if cluster.on_cluster() else _FileConfig()
