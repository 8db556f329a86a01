"""Checkpoints of training, which any number of workers can continue from.

Each is named by a digest of all that its result depends on. So a rerun, and another trial of a sweep, find it again.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from vaeclip import hashing, storage
from vaeclip.training.process_group import ProcessGroup

Tensors = dict[str, Tensor]


class SavedState(NamedTuple):
    progress: dict[str, Any]  # JSON
    tensors: dict[str, Tensors]  # in sections, whose names have no slash


@dataclass(frozen=True)
class Checkpoints:
    """The first worker reads and writes for all. Without a folder, nothing is kept."""

    folder: str | None = None
    group: ProcessGroup = field(default_factory=ProcessGroup)
    on_save: Callable[[str], None] = lambda url: None

    def save(self, name: str, state: SavedState) -> None:
        if not self.folder or self.group.rank != 0:
            return
        tensors = {
            f"{section}/{tensor}": values.detach().cpu().contiguous()
            for section, named in state.tensors.items()
            for tensor, values in named.items()
        }
        tensors["progress"] = _as_tensor(json.dumps(state.progress))
        tensors["checksum"] = _checksum(tensors)
        storage.write(self._url(name), safetensors.torch.save(tensors))
        self.on_save(self._url(name))

    def load(self, name: str) -> SavedState | None:
        """A damaged checkpoint counts as none, so its work is done again."""
        if not self.folder:
            return None
        url = self._url(name)
        content = self.group.broadcast(lambda: storage.read(url) if storage.info(url) else b"")
        try:
            tensors = safetensors.torch.load(content)
        except safetensors.SafetensorError:
            return None
        recorded = tensors.pop("checksum", None)
        if recorded is None or not torch.equal(recorded, _checksum(tensors)):
            return None
        state = SavedState(json.loads(tensors.pop("progress").numpy().tobytes()), {})
        for path, values in tensors.items():
            section, _, tensor = path.partition("/")
            state.tensors.setdefault(section, {})[tensor] = values
        return state

    def _url(self, name: str) -> str:
        return f"{self.folder}/{name}.safetensors"


def checkpoint_name(*inputs: Any) -> str:
    """`inputs` are all that the result depends on. The number in front changes with the layout of the files."""
    return hashing.digest(2, *inputs)


def _checksum(tensors: Tensors) -> Tensor:
    checksums = {name: hashing.checksum(_bytes_of(values)) for name, values in tensors.items()}
    return _as_tensor(hashing.digest(checksums))


def _bytes_of(values: Tensor) -> bytes | memoryview:
    return values.flatten().view(torch.uint8).numpy().data if values.numel() else b""


def _as_tensor(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
