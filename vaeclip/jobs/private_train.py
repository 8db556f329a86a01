"""Ray Train on a private Ray. Its workers meet through a file, since torch's TCP store listens on every interface."""

import os
import uuid
from dataclasses import dataclass
from typing import Any

import ray
import torch.distributed as dist
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback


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


class PrivateTrainer(TorchTrainer):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, torch_config=_FileConfig(), **keywords)

    def _create_default_callbacks(self) -> list[Any]:
        """The cleaner waits in vain for the API server, and all of a private Ray ends with its driver anyway."""
        return [
            each for each in super()._create_default_callbacks() if not isinstance(each, PlacementGroupCleanerCallback)
        ]
