"""The inputs of fine-tuning. Each distinct image and text is prepared once, and written to a file with others."""

import functools
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from vaeclip import cache, hashing, storage
from vaeclip.copies.splits import TEST, TRAIN, VAL
from vaeclip.corpus.images import fetch
from vaeclip.errors import VaeclipError
from vaeclip.features.backbone import load_model
from vaeclip.features.checkpoint import Checkpoint, find_checkpoint
from vaeclip.features.fast_model import stack
from vaeclip.features.frozen_blocks import FrozenBlocks, blocks_of, towers_of
from vaeclip.features.pixels import DecodedImage, Inputs, Preprocessor
from vaeclip.features.post_encoder import decode_all
from vaeclip.features.windows import WindowTokenizer
from vaeclip.training.selection import Selection

CHUNK_SIZE = 256  # images or texts in one file
_MOST_TEXT_TOKENS = 77
_FLOAT16_BYTES = 2


class Chunk(NamedTuple):
    modality: str
    number: int


@dataclass(frozen=True, kw_only=True)
class PreparedPairs:
    pairs: Selection  # train and validation pairs, whose ids count from 0 without gaps
    encoder: str
    layers: int | str  # how many blocks train, or "all"
    root: str  # of the corpus
    folder: str
    holds_hidden: bool  # whether the files hold the frozen blocks' output, or only the encoder's input

    @classmethod
    def plan(
        cls, selection: Selection, checkpoint: Checkpoint, layers: int | str, *, root: str, folder: str
    ) -> "PreparedPairs":
        """Test posts, and posts known to be fake, take no part."""
        pairs = selection.take((selection.splits != TEST) & (selection.labels == 0))
        if (pairs.splits == TRAIN).sum() < 2 or (pairs.splits == VAL).sum() < 2:
            raise VaeclipError(
                "Fine-tuning needs two or more image-text pairs in train and in validation that are not labelled fake."
            )
        renumbered = {modality: np.unique(ids, return_inverse=True)[1] for modality, ids in pairs.ids.items()}
        pairs = replace(pairs, ids=renumbered)
        towers = towers_of(load_model(checkpoint))
        depth = min(len(blocks_of(tower)) for tower in towers.values())
        if isinstance(layers, int) and layers > depth:
            raise VaeclipError(f"--layers {layers} is more than the encoder's {depth} blocks. Use --layers all.")
        holds_hidden = layers not in ("all", depth) and _hidden_states_fit(pairs, towers, folder)
        return cls(
            pairs=pairs, encoder=checkpoint.name, layers=layers, root=root, folder=folder, holds_hidden=holds_hidden
        )

    @property
    def checkpoint(self) -> Checkpoint:
        return find_checkpoint(self.encoder, self.pairs.store.encoder.weights)

    def chunks(self) -> list[Chunk]:
        return [
            Chunk(modality, number)
            for modality, ids in self.pairs.ids.items()
            for number in range(ids.max() // CHUNK_SIZE + 1)
        ]

    def url(self, chunk: Chunk) -> str:
        subfolder = "hidden" if self.holds_hidden else "inputs"
        return f"{self.folder}/{subfolder}/{chunk.modality}-{chunk.number}.safetensors"

    def is_written(self, chunk: Chunk) -> bool:
        """Whether an earlier run has written the chunk's file, and it is still whole."""
        checksum_url = f"{self.url(chunk)}.checksum"
        if not storage.info(checksum_url):
            return False
        return storage.read(checksum_url).decode(errors="replace") == storage.file_checksum(self.url(chunk))


def _hidden_states_fit(pairs: Selection, towers: dict[str, Any], folder: str) -> bool:
    """Whether the frozen blocks' output would fill less than half of the free disk."""
    if storage.info(f"{folder}/hidden"):  # what an interrupted run has written must not change the answer
        return True
    image = towers["image"].config
    image_tokens = getattr(image, "num_patches", None) or (image.image_size // image.patch_size) ** 2 + 1
    tokens = {"image": image_tokens, "text": _MOST_TEXT_TOKENS}
    values = sum((ids.max() + 1) * tokens[name] * towers[name].config.hidden_size for name, ids in pairs.ids.items())
    disk = pairs.store.url if storage.is_local(folder) else cache.folder("training")
    return bool(values * _FLOAT16_BYTES < shutil.disk_usage(disk).free / 2)


class ChunkWriter:
    """Writes one chunk's file. A post gives its first usable image and the first window of its text."""

    def __init__(self, prepared: PreparedPairs, device: str, threads: int) -> None:
        self.prepared, self.threads = prepared, threads
        checkpoint = prepared.checkpoint
        self.frozen = None
        if prepared.holds_hidden:
            faithful = prepared.pairs.store.manifest.precision  # what embedding found for these weights
            precision = faithful[0] if len(faithful) == 1 else "fp32"
            self.frozen = FrozenBlocks(checkpoint, int(prepared.layers), precision, device, threads)
        self.preprocessor = Preprocessor(checkpoint)
        self.tokenizer = self.frozen.tokenizer if self.frozen else WindowTokenizer(checkpoint)

    def __call__(self, chunk: Chunk) -> Chunk:
        pairs, url = self.prepared.pairs, self.prepared.url(chunk)
        first_pair_of_id = np.unique(pairs.ids[chunk.modality], return_index=True)[1]
        positions = first_pair_of_id[chunk.number * CHUNK_SIZE : (chunk.number + 1) * CHUNK_SIZE]
        posts = pairs.store.rows_at(pairs.rows[positions], ["text", "images"])
        if chunk.modality == "image":
            inputs = self._first_images(posts["images"].to_pylist())
        else:
            inputs = [windows[0].inputs for windows in self.tokenizer(posts["text"].to_pylist())]
        tensors = stack(inputs)
        if self.frozen:
            tensors.pop("pixel_values", None)
            tensors["hidden"] = torch.from_numpy(self.frozen(inputs))
        content = safetensors.torch.save(tensors)
        storage.write(url, content)
        storage.write(f"{url}.checksum", hashing.checksum(content).encode())
        return chunk

    def _first_images(self, posts: list[list[str]]) -> list[Inputs]:
        contents = fetch(self.prepared.root, (reference for references in posts for reference in references))
        decoded = decode_all(self.preprocessor, contents, self.threads)
        inputs = []
        for references in posts:
            usable = [image for reference in references if isinstance(image := decoded[reference], DecodedImage)]
            if not usable:
                raise VaeclipError(f"The image {references[0]} changed while the job ran. Run it again.")
            inputs.append(usable[0].inputs)
        return inputs


class PreparedReader:
    """Rows of the prepared files, memory-mapped. Files in object storage are first copied into `folder`."""

    def __init__(self, prepared: PreparedPairs, folder: str) -> None:
        self.prepared, self.folder = prepared, Path(folder)
        self.file = functools.lru_cache(512)(self._open)

    def __call__(self, modality: str, rows: Tensor) -> Inputs:
        inputs = []
        for item in self.prepared.pairs.ids[modality][rows.numpy()].tolist():
            number, row = divmod(item, CHUNK_SIZE)
            file = self.file(Chunk(modality, number))
            inputs.append({name: file.get_slice(name)[row] for name in file.keys()})  # noqa: SIM118
        return stack(inputs)

    def _open(self, chunk: Chunk) -> Any:
        path = url = self.prepared.url(chunk)
        if not storage.is_local(url):
            path = str(self.folder / url.rpartition("/")[2])
            if not storage.info(path):
                storage.write(path, storage.read(url))
        return safetensors.safe_open(path, "pt")
