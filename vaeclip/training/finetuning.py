"""Fine-tune the encoder with the matcher's own loss: prepare each image and text once, then train from that."""

import functools
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from vaeclip import cache, storage
from vaeclip.copies.splits import TEST, TRAIN, VAL
from vaeclip.corpus.images import fetch
from vaeclip.errors import VaeclipError
from vaeclip.features.backbone import has_bf16, load_model, stack
from vaeclip.features.checkpoint import Checkpoint, find_checkpoint
from vaeclip.features.frozen_blocks import FrozenBlocks, Trainable, blocks_of, towers_of
from vaeclip.features.pixels import DecodedImage, Inputs, Preprocessor
from vaeclip.features.post_encoder import decode_all
from vaeclip.features.windows import WindowTokenizer
from vaeclip.settings import FinetuneSettings
from vaeclip.training.loop import Loop, Record
from vaeclip.training.matching import Matching
from vaeclip.training.selection import Selection

CHUNK = 256  # images or texts in one prepared file
Chunk = tuple[str, int]  # "image" or "text", and its number


@dataclass(frozen=True)
class Finetuning:
    pairs: Selection  # train and validation pairs, numbered so that image_ids and text_ids count from 0
    settings: FinetuneSettings
    encoder: str
    root: str  # of the corpus
    scratch: str
    frozen_once: bool  # whether the prepared files hold the frozen blocks' output, or only the encoder's input

    @classmethod
    def plan(
        cls, selection: Selection, settings: FinetuneSettings, checkpoint: Checkpoint, root: str, scratch: str
    ) -> "Finetuning":
        """Test posts, and posts known to be fake, take no part."""
        pairs = selection.take((selection.splits != TEST) & (selection.labels == 0))
        if (pairs.splits == TRAIN).sum() < 2 or (pairs.splits == VAL).sum() < 2:
            raise VaeclipError(
                "Fine-tuning needs two or more image-text pairs in train and in validation that are not labelled fake."
            )
        images, texts = (np.unique(ids, return_inverse=True)[1] for ids in (pairs.image_ids, pairs.text_ids))
        pairs = replace(pairs, image_ids=images, text_ids=texts)
        towers = towers_of(load_model(checkpoint))
        depth = min(len(blocks_of(tower)) for tower in towers)
        if isinstance(settings.layers, int) and settings.layers > depth:
            raise VaeclipError(
                f"--layers {settings.layers} is more than the encoder's {depth} blocks. Use --layers all."
            )
        image, text = (tower.config for tower in towers)
        tokens = getattr(image, "num_patches", None) or (image.image_size // image.patch_size) ** 2 + 1
        size = 2 * (
            (pairs.image_ids.max() + 1) * tokens * image.hidden_size
            + (pairs.text_ids.max() + 1) * 77 * text.hidden_size
        )
        # What an interrupted run has prepared takes up disk, and must not change this answer.
        resumed = storage.info(f"{scratch}/hidden") is not None
        fits = (
            resumed
            or 2 * size
            < shutil.disk_usage(selection.store.url if storage.is_local(scratch) else cache.folder("training")).free
        )
        return cls(
            pairs, settings, checkpoint.name, root, scratch, bool(fits and settings.layers not in ("all", depth))
        )

    @property
    def checkpoint(self) -> Checkpoint:
        return find_checkpoint(self.encoder, self.pairs.store.encoder["weights"])

    def chunks(self) -> list[Chunk]:
        return [(kind, number) for kind in ("image", "text") for number in range(self.ids(kind).max() // CHUNK + 1)]

    def ids(self, kind: str) -> np.ndarray:
        return self.pairs.image_ids if kind == "image" else self.pairs.text_ids

    def url(self, chunk: Chunk) -> str:
        return f"{self.scratch}/{'hidden' if self.frozen_once else 'inputs'}/{chunk[0]}-{chunk[1]}.safetensors"

    def is_prepared(self, chunk: Chunk) -> bool:
        """Whether an earlier run has written the chunk's file, and it is still whole."""
        recorded = f"{self.url(chunk)}.checksum"
        return bool(storage.info(recorded)) and storage.read(recorded).decode(
            errors="replace"
        ) == storage.file_checksum(self.url(chunk))

    def train(self, out: str, loop: Loop) -> list[Record]:
        """One worker's whole job. The first worker saves the checkpoint in `out`."""
        settings, checkpoint, device = self.settings, self.checkpoint, loop.team.device
        mixed = has_bf16() if device == "cpu" else torch.cuda.is_bf16_supported(False)
        model = Trainable(checkpoint, settings.layers, self.frozen_once, mixed and settings.precision != "fp32", device)
        with tempfile.TemporaryDirectory(dir=cache.folder("training")) as folder:
            matching = self.matching(model, _Prepared(self, folder), loop)
            key = storage.digest(self.pairs.key, "encoder")
            history = loop.fit(matching.stage(0, key, model.parameters(), settings.seed, may_keep_start=True))
        if loop.team.rank == 0:
            _save(checkpoint, None if history[0]["kept"] else model.model, out)
        return history

    def matching(self, model: Trainable, prepared: "_Prepared", loop: Loop) -> Matching:
        train, val = (np.flatnonzero(self.pairs.splits == side) for side in (TRAIN, VAL))
        return Matching(
            lambda rows: model(prepared("image", rows)),
            lambda rows: model(prepared("text", rows)),
            self.pairs.image_ids,
            self.pairs.text_ids,
            train,
            val,
            model.scale,
            self.settings,
            loop.team,
            rows_at_once=32,
        )


class Preparer:
    """Writes one chunk's file. A post gives its first usable image and the first window of its text."""

    def __init__(self, job: Finetuning, device: str, threads: int) -> None:
        checkpoint, precisions = job.checkpoint, job.pairs.store.manifest["precision"]
        self.job, self.threads, self.frozen = job, threads, None
        if job.frozen_once:  # at the precision that embedding found faithful
            self.frozen = FrozenBlocks(
                checkpoint, int(job.settings.layers), precisions[0] if len(precisions) == 1 else "fp32", device, threads
            )
        self.preprocessor, self.tokenizer = (
            Preprocessor(checkpoint),
            self.frozen.tokenizer if self.frozen else WindowTokenizer(checkpoint),
        )

    def __call__(self, chunk: Chunk) -> Chunk:
        job, (kind, number) = self.job, chunk
        first = np.unique(job.ids(kind), return_index=True)[1][number * CHUNK : (number + 1) * CHUNK]
        posts = job.pairs.store.rows_at(job.pairs.rows[first], ["text", "images"])
        items = (
            self._images(posts["images"].to_pylist())
            if kind == "image"
            else [w[0][0] for w in self.tokenizer(posts["text"].to_pylist())]
        )
        tensors = stack(items)
        if self.frozen:
            tensors.pop("pixel_values", None)
            tensors["hidden"] = torch.from_numpy(self.frozen(items))
        storage.write(job.url(chunk), content := safetensors.torch.save(tensors))
        storage.write(f"{job.url(chunk)}.checksum", storage.checksum(content).encode())
        return chunk

    def _images(self, posts: list[list[str]]) -> list[Inputs]:
        decoded = decode_all(
            self.preprocessor, fetch(self.job.root, (name for names in posts for name in names)), self.threads
        )
        pictures = [
            [picture for name in names if isinstance(picture := decoded[name], DecodedImage)] for names in posts
        ]
        if not all(pictures):
            raise VaeclipError(f"The image {posts[pictures.index([])][0]} changed while the job ran. Run it again.")
        return [found[0].inputs for found in pictures]


class _Prepared:
    """Rows of the prepared files, memory-mapped. Files in object storage are first copied into `folder`."""

    def __init__(self, job: Finetuning, folder: str) -> None:
        self.job, self.folder = job, Path(folder)
        self.file = functools.lru_cache(512)(self._open)

    def _open(self, chunk: Chunk) -> Any:
        path = url = self.job.url(chunk)
        if not storage.is_local(url):
            path = str(self.folder / url.rpartition("/")[2])
            if not storage.info(path):
                storage.write(path, storage.read(url))
        return safetensors.safe_open(path, "pt")

    def __call__(self, kind: str, rows: Tensor) -> Inputs:
        places = (divmod(item, CHUNK) for item in self.job.ids(kind)[rows.numpy()].tolist())
        files = ((self.file((kind, number)), row) for number, row in places)
        return stack([{name: file.get_slice(name)[row] for name in file.keys()} for file, row in files])  # noqa: SIM118


def _save(checkpoint: Checkpoint, model: Any | None, out: str) -> None:
    """With no model, the starting weights are copied as they are, so that their stores stay valid."""
    with tempfile.TemporaryDirectory(dir=cache.folder("training")) as folder:
        files = {
            file.name: file
            for file in checkpoint.folder.iterdir()
            if file.suffix in (".json", ".txt", ".model") and file.name[0] != "_"
        }
        if model is None:
            files |= {file.name: file for file in checkpoint.weight_files}
        else:
            model.cpu().save_pretrained(folder)
            files = {name: file for name, file in files.items() if not name.endswith(".index.json")}
            files |= {file.name: file for file in Path(folder).iterdir()}
        for name, file in files.items():
            storage.write(f"{out}/{name}", file.read_bytes())
