"""The CPUs and GPUs that a job can have."""

from dataclasses import dataclass

from vaeclip.errors import VaeclipError
from vaeclip.runtime import ray_internals, session
from vaeclip.threads import cores


@dataclass(frozen=True, kw_only=True)
class Capacity:
    cpus: int
    gpus: int
    smallest_node: int  # in CPUs
    can_add_gpus: bool = False  # whether the autoscaler has nodes with GPUs to start

    @classmethod
    def of_ray(cls) -> "Capacity":
        nodes = [node["Resources"] for node in session.live_nodes()]
        possible = ray_internals.autoscaler_node_resources() if session.on_cluster() else []
        return cls(
            cpus=int(sum(node.get("CPU", 0) for node in nodes)),
            gpus=int(sum(node.get("GPU", 0) for node in nodes)),
            smallest_node=int(min((node["CPU"] for node in nodes + possible if node.get("CPU", 0) >= 1), default=1)),
            can_add_gpus=any(node.get("GPU") for node in possible),
        )

    @classmethod
    def of_this_process(cls) -> "Capacity":
        import torch

        return cls(cpus=cores(), gpus=torch.cuda.device_count(), smallest_node=cores())

    def device(self, asked: str) -> str:
        if asked == "cuda" and not self.gpus and not session.on_cluster():
            raise VaeclipError("--device cuda was asked for, but this machine has no GPU.")
        if asked != "auto":
            return asked
        return "cuda" if self.gpus or self.can_add_gpus else "cpu"

    def room_for(self, cpus: int, gpus: int) -> int:
        """How many workers of this size fit now. One that needs GPUs is limited by those alone."""
        return self.gpus // gpus if gpus else self.cpus // cpus
