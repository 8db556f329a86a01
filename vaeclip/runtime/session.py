"""Join the cluster that a job was submitted to, or start a private Ray."""

import logging
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vaeclip import NO_TELEMETRY, cache, storage
from vaeclip.errors import VaeclipError
from vaeclip.runtime import capture, ray_internals

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE_MARK = "VAECLIP_PRIVATE_RAY"  # in the environment of the workers of a private Ray
_WORKER_ENVIRONMENT = NO_TELEMETRY | {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # Ray Train takes one report from the workers each time
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "900",  # a cloud node takes minutes to boot
}
_PRIVATE_ENVIRONMENT = {
    _PRIVATE_MARK: "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's one switch for listening on loopback only
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
_HEAD_SECONDS = 20.0
_private_node: str | None = None


def on_cluster() -> bool:
    """Whether there is a Ray that vaeclip did not start."""
    if node := this_node():
        return _PRIVATE_MARK not in os.environ and node != _private_node
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def this_node() -> str | None:
    """Ray's id of this node, or None if this process is not connected to Ray."""
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().get_node_id() if ray is not None and ray.is_initialized() else None


def live_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def connect() -> None:
    """Make sure that Ray runs. A private Ray lives until this process ends."""
    for name, value in _WORKER_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import ray

    if ray.is_initialized():
        return
    # What Ray prints is worth keeping in a log file, but is only noise in a terminal.
    is_captured = capture.log_file is not None
    options = {"log_to_driver": is_captured, "logging_level": logging.INFO if is_captured else logging.ERROR}
    if on_cluster():
        _join_cluster(os.environ["RAY_ADDRESS"], options)
    else:
        _start_private_ray(options)


def ray_storage(url: str) -> dict[str, Any]:
    """The storage of a `RunConfig`. Ray would open a URL with pyarrow, which lacks fsspec's settings and protocols."""
    from pyarrow.fs import FSSpecHandler, PyFileSystem

    filesystem, path = storage.filesystem(url)
    wrapped = None if storage.is_local(url) else PyFileSystem(FSSpecHandler(filesystem))
    return {"storage_path": path, "storage_filesystem": wrapped}


def _join_cluster(address: str, options: dict[str, Any]) -> None:
    import ray

    try:
        if "://" not in address:  # Ray's client has a time limit of its own
            _wait_for_head(address)
        ray.init(**options)
    except (OSError, ValueError) as error:
        raise VaeclipError(f"Cannot reach the Ray cluster at RAY_ADDRESS: {error}") from None


def _wait_for_head(address: str) -> None:
    """Ray itself would try a wrong address for minutes, in silence."""
    host, _, port = ray_internals.head_address(address).rpartition(":")
    deadline = time.monotonic() + _HEAD_SECONDS
    while True:
        try:
            return socket.create_connection((host.strip("[]"), int(port)), _HEAD_SECONDS).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConnectionError(f"nothing answers at {host}:{port} ({error}).") from None
            time.sleep(0.5)


def _start_private_ray(options: dict[str, Any]) -> None:
    global _private_node
    import ray

    if "RAY_AUTH_TOKEN_PATH" not in os.environ and not cache.can_write_in(Path.home() / ".ray"):
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Ray would fail to save one there
    with _environment(_PRIVATE_ENVIRONMENT), ray_internals.loopback_only():
        ray.init("local", include_dashboard=False, **options)
    _private_node = this_node()


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Ray's processes inherit these. The user's own program gets its environment back as it was."""
    before = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
