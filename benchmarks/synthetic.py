"""Stores of any size, made by varying the posts of a real one."""

import dataclasses
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import vaeclip
from vaeclip.features.checkpoint import TEXT, find_checkpoint
from vaeclip.features.sentences import MEANING, STYLE, sentence_group
from vaeclip.manifest import StorePart
from vaeclip.settings import DEFAULT_TEXT_ENCODER
from vaeclip.storage import file_checksum
from vaeclip.store.column_groups import Column
from vaeclip.store.columns import EMBEDDINGS, embedding_column, embedding_matrix
from vaeclip.store.parts import write_part
from vaeclip.store.reader import Store

PART = 800


class Variations:
    def __init__(self, store: str) -> None:
        self.real = real = Store(store)
        pool = pa.concat_tables(real.scan(["status", "text", "label", *EMBEDDINGS]))
        pool = pool.filter(np.array(pool["status"].to_pylist()) == "ok")
        self.vectors = {name: self._matrix(pool[name]) for name in EMBEDDINGS}
        self.texts, self.labels = pool["text"].to_pylist(), pool["label"].to_pylist()
        self.words = [word for text in self.texts for word in text.split()]
        self.noise = torch.randn(2**14, real.width, generator=torch.Generator().manual_seed(0)) * 0.35 / real.width**0.5

    def part(self, start: int, n: int) -> pa.Table:
        """Every text is distinct, has a real post's length, and is made of real words. Every image is distinct too."""
        rng = np.random.default_rng(start)
        like, ids = rng.integers(len(self.texts), size=n), [f"p{row}" for row in range(start, start + n)]
        drawn = rng.integers(len(self.words), size=(n, 40)).tolist()
        texts = [" ".join(self.words[at] for at in some)[: len(self.texts[post])] for post, some in zip(like, drawn)]
        hashes = [hashlib.md5(name.encode()).hexdigest() for name in ids]
        columns = {
            "id": ids,
            "key": [f"synthetic:{name[1:]}" for name in ids],
            "text": texts,
            "status": ["ok"] * n,
            "text_hash": hashes,
            "image_hashes": [[each] for each in hashes],
            "image_phashes": rng.integers(2**63, size=(n, 1)).tolist(),
        }
        columns |= dict.fromkeys(("label", "split", "group"), pa.nulls(n, pa.string()))
        columns |= dict.fromkeys(("images", "missing_images"), pa.array([[]] * n, pa.list_(pa.string())))
        columns |= {name: self._varied(known[like], rng, 2) for name, known in self.vectors.items()}
        return pa.table(columns, metadata={"precision": "int8"})

    def with_copies(self, posts: pa.Table, originals: pa.Table, rng: np.random.Generator) -> pa.Table:
        """The first posts become edited copies of the `originals`: near in both vectors, with half of their words."""
        texts = posts["text"].to_pylist()
        for row, original in enumerate(originals["text"].to_pylist()):
            texts[row] = f"{original[: len(original) // 2]} {texts[row][len(texts[row]) // 2 :]}"
        columns = {name: posts[name] for name in posts.column_names} | {"text": texts}
        for name in EMBEDDINGS:
            copies = self._varied(self._matrix(originals[name]), rng, 1)
            columns[name] = pa.concat_arrays([copies, *posts[name][len(copies) :].chunks])
        return pa.table(columns, metadata=posts.schema.metadata)

    def store(self, folder: Path, n: int, parts_folder: Path, part: Callable[[int, int], pa.Table]) -> Path:
        """It has no labels. Stores with one `parts_folder` share their parts through hard links."""
        if (folder / "_manifest.json").exists():
            return folder
        folder.mkdir(parents=True)
        parts = []
        for start in range(0, n, PART):
            rows = min(PART, n - start)
            shared = parts_folder / f"part-{start:010}-{rows}.parquet"
            if not shared.exists():
                write_part(str(shared), part(start, rows))
            os.link(shared, folder / shared.name)
            parts.append(StorePart(name=shared.name, rows=rows, status={"ok": rows}, labelled=0))
        shutil.copy(f"{self.real.url}/_cues.json", folder)
        files = {name: file_checksum(str(folder / name)) for name in ("_cues.json", *(part.name for part in parts))}
        self.real.manifest.model_copy(update={"parts": parts, "files": files, "carried": []}).save(str(folder))
        vaeclip.add_columns(folder, text_encoder="none", workers=0)
        return folder

    def add_sentences(self, folder: Path) -> Path:
        """The centred text embedding stands in for the text encoder's vectors, which would take hours to compute."""
        centre = self.vectors["text_embedding"].mean(0)

        def centred(posts: pa.Table) -> pa.Table:
            return pa.table(dict.fromkeys((MEANING, STYLE), self._column(self._matrix(posts.column(0)) - centre)))

        group = sentence_group(find_checkpoint(DEFAULT_TEXT_ENCODER, kind=TEXT))
        columns = dict.fromkeys(group.columns, Column(["text_embedding"], centred))
        vaeclip.add_columns(folder, dataclasses.replace(group, columns=columns), workers=0)
        return folder

    def _varied(self, vectors: torch.Tensor, rng: np.random.Generator, times: int) -> pa.Array:
        return self._column(vectors + self.noise[rng.integers(len(self.noise), size=(times, len(vectors)))].sum(0))

    def _matrix(self, column: pa.ChunkedArray) -> torch.Tensor:
        return torch.from_numpy(embedding_matrix(column, self.real.width)).float()

    def _column(self, vectors: torch.Tensor) -> pa.Array:
        return embedding_column(list(torch.nn.functional.normalize(vectors).half().numpy()), self.real.width)
