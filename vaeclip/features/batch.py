"""Some posts on their way through a model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from vaeclip.store.columns import EMBEDDING_OF, EMBEDDINGS, embedding_matrices, present

MODALITIES = tuple(EMBEDDING_OF)
BATCH_COLUMNS = ["text", *EMBEDDINGS]  # the columns of a store that a batch is made from
RAW_TEXT_CHARACTERS = 2000
MODALITY_MASKS = 4  # the values of `modality_mask`
BOTH = 3


@dataclass(frozen=True)
class Batch:
    """B posts. The modalities are "image" and "text"."""

    embeddings: dict[str, Tensor]  # by modality: [B, D] unit vectors, or zeros where a post lacks it
    present: dict[str, Tensor]  # by modality: [B] booleans
    columns: pa.Table | None = None  # `text` and the columns of column groups. The networks train without them.

    @classmethod
    def from_table(cls, posts: pa.Table, width: int) -> "Batch":
        """From rows of a store, which need the `BATCH_COLUMNS`."""
        matrices = embedding_matrices(posts, width)
        return cls(
            embeddings={modality: torch.from_numpy(matrix).float() for modality, matrix in matrices.items()},
            present={modality: torch.from_numpy(present(posts[name])) for modality, name in EMBEDDING_OF.items()},
            columns=posts.drop_columns(EMBEDDINGS),
        )

    def __len__(self) -> int:
        return len(self.present["text"])

    def __getitem__(self, name: str) -> pa.ChunkedArray:
        """A column of one of the model's column groups."""
        assert self.columns is not None, "this batch holds only embeddings"
        return self.columns[name]

    @cached_property
    def raw_texts(self) -> list[str | None]:
        """The first 2,000 characters of each text as it was written, or None where a post has no usable text."""
        texts = zip(self["text"].to_pylist(), self.present["text"].tolist())
        return [text[:RAW_TEXT_CHARACTERS] if is_present else None for text, is_present in texts]

    def has(self, *modalities: str) -> Tensor:
        """[B] booleans: which posts have all of these."""
        has_all = torch.ones_like(self.present["text"])
        for modality in modalities:
            has_all = has_all & self.present[modality]
        return has_all

    def cosines(self) -> Tensor:
        """[B]: between each post's image and its text, or 0 if it lacks one."""
        return torch.linalg.vecdot(self.embeddings["image"], self.embeddings["text"])

    def mean(self, modality: str, weights: np.ndarray) -> Tensor:
        """[D]: the weighted mean over the posts that have this modality."""
        shares = torch.from_numpy(weights) * self.present[modality]
        return shares @ self.embeddings[modality] / shares.sum().clamp(min=1e-9)

    def centred(self, modality: str, mean: Tensor) -> Tensor:
        """[B, D]: the embeddings less `mean`, at unit length again. Absent ones stay zeros."""
        centred = self.embeddings[modality] - mean
        lengths = torch.linalg.vector_norm(centred, dim=1).clamp(min=1e-12)
        return centred.mul_((self.present[modality] / lengths)[:, None])

    def take(self, rows: np.ndarray) -> "Batch":
        return Batch(
            embeddings={modality: values[rows] for modality, values in self.embeddings.items()},
            present={modality: values[rows] for modality, values in self.present.items()},
            columns=None if self.columns is None else self.columns.take(rows),
        )

    def showing(self, modality: str, shown: Tensor) -> "Batch":
        """The same posts, as if they lacked this modality wherever `shown` [B] is false."""
        return replace(
            self,
            embeddings=self.embeddings | {modality: self.embeddings[modality] * shown[:, None]},
            present=self.present | {modality: self.present[modality] & shown},
        )

    def without(self, *modalities: str) -> "Batch":
        batch = self
        for modality in modalities:
            batch = batch.showing(modality, torch.zeros_like(self.present[modality]))
        return batch


def modality_mask(present: dict[str, Tensor]) -> Tensor:
    """[B]: 0 for a post with nothing, 1 for an image alone, 2 for a text alone, and 3 for both."""
    return present["image"].long() + 2 * present["text"].long()


def hidden_modalities(modalities: str) -> list[str]:
    """Those that the setting `modalities` keeps a model from looking at."""
    return [] if modalities == "both" else [modality for modality in MODALITIES if modality != modalities]
