"""Checking that every node of a cluster sees the local paths that a job uses."""

import os
import socket
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vaeclip import storage
from vaeclip.errors import VaeclipError
from vaeclip.ownership import WORK
from vaeclip.runtime import session


@dataclass(frozen=True)
class SharedPaths:
    markers: dict[str, str] = field(default_factory=dict)  # each path, with a file that shows that a node sees it

    def refusal(self) -> VaeclipError | None:
        """The error to raise if this node cannot see them all."""
        for path, marker in self.markers.items():
            if not os.path.exists(marker):
                return VaeclipError(
                    f"The node {socket.gethostname()} cannot see {path}. Use object storage or a shared mount."
                )
        return None


def check_shared_paths(out: str | None, inputs: Sequence[str]) -> SharedPaths:
    """Ask the nodes that are there now. The result lets each node that joins later check for itself."""
    markers = {url: url for url in inputs if storage.is_local(url)}
    if out and storage.is_local(out):
        # A folder of the same name on another disk would pass a test of existence. Publishing removes this file.
        markers[out] = f"{out}/{WORK}/marker-{uuid.uuid4().hex}"
        storage.write(markers[out], b"")
    shared = SharedPaths(markers)
    if markers and (refusal := _first_refusal(shared)):
        if out and out in markers:
            storage.remove_file(markers[out])
        raise refusal
    return shared


def _first_refusal(shared: SharedPaths) -> VaeclipError | None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = session.live_nodes()
    places: list[dict[str, Any]] = [
        {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)}
        for node in nodes
        if node["NodeID"] != session.this_node()
    ]
    if not any(node["Resources"].get("CPU") for node in nodes):
        places.append({"num_cpus": 1})  # this waits for the first worker that the autoscaler starts
    ask = ray.remote(lambda: shared.refusal())
    return next(filter(None, ray.get([ask.options(**place).remote() for place in places])), None)
