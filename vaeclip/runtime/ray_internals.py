"""Every use of a private part of Ray. Check this file against Ray's source before moving to another minor release."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray that is started within this listens on loopback alone, and has no API server.

    With no dashboard, that server's only task is usage statistics. For those it asks the cloud metadata addresses, even
    when they are switched off.
    """
    from ray._private import node, ray_constants

    before = ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server
    ray_constants.ENABLE_RAY_CLUSTER = False
    node.Node.start_api_server = lambda *arguments, **keywords: None
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server = before


def head_address(address: str) -> str:
    """HOST:PORT, for any way of naming a head that `ray.init` takes, such as "auto"."""
    from ray._private.services import canonicalize_bootstrap_address

    return str(canonicalize_bootstrap_address(address))


def autoscaler_node_resources() -> list[dict[str, float]]:
    """The resources of each kind of node that the cluster's autoscaler may start."""
    from ray._private.state import state

    groups = getattr(state.get_cluster_config(), "node_group_configs", ())
    return [dict(group.resources) for group in groups if group.max_count]


def loopback_trainer(*arguments: Any, **keywords: Any) -> Any:
    """A `TorchTrainer` for a private Ray. Its workers meet through a file, as torch's store listens on every interface.

    The classes are defined here because their imports load torch, which a job that does not train never needs.
    """
    import ray
    import torch.distributed as dist
    from ray.train.torch import TorchConfig, TorchTrainer
    from ray.train.torch.config import _TorchBackend
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    def join(rank: int, options: dict[str, Any]) -> None:
        dist.init_process_group(rank=rank, **options)

    class FileBackend(_TorchBackend):
        def on_start(self, workers: Any, config: TorchConfig) -> None:
            session = ray._private.worker._global_node.get_session_dir_path()
            options = {
                "backend": "nccl" if workers.get_resources_per_worker().get("GPU") else "gloo",
                "init_method": "file://" + os.path.join(session, f"rendezvous-{uuid.uuid4().hex}"),
                "world_size": len(workers),
            }
            ray.get([workers.execute_single_async(rank, join, rank, options) for rank in range(len(workers))])

    @dataclass
    class FileConfig(TorchConfig):
        @property
        def backend_cls(self) -> type:
            return FileBackend

    class LoopbackTrainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            """The cleaner would wait in vain for the API server. A private Ray ends with its driver anyway."""
            callbacks = super()._create_default_callbacks()
            return [each for each in callbacks if not isinstance(each, PlacementGroupCleanerCallback)]

    return LoopbackTrainer(*arguments, torch_config=FileConfig(), **keywords)
