"""A worker's copy of the posts that it trains and validates on."""

import tempfile
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vaeclip import cache
from vaeclip.copies.splits import TEST
from vaeclip.evidence.ngrams import READ_CHARACTERS
from vaeclip.store.parts import EMBEDDINGS, embedding_matrix
from vaeclip.training.selection import Selection

IN_MEMORY_BYTES = 2**28  # a larger matrix is mapped from local disk
MOST_FOR_LINEAR_MODELS = 50_000  # these are fitted in one piece, so they see a sample of a larger set


@dataclass(frozen=True)
class Posts:
    selection: Selection
    images: np.ndarray  # [N, D] float16, zeros where absent
    texts: np.ndarray
    sample: np.ndarray  # ascending positions of the posts for the linear models and calibration
    raw_texts: list[str | None]  # the raw texts of that sample

    @classmethod
    def load(cls, selection: Selection) -> "Posts":
        """Test posts are never read."""
        selection = selection.take(selection.splits != TEST)
        n, width = len(selection.rows), selection.store.width
        images, texts = _matrix(n, width), _matrix(n, width)
        sample = np.sort(np.random.default_rng(0).permutation(n)[:MOST_FOR_LINEAR_MODELS])
        wording, start = [], 0
        for part in selection.store.take(selection.rows, [*EMBEDDINGS, "text"]):
            stop = start + len(part)
            images[start:stop], texts[start:stop] = (embedding_matrix(part[name], width) for name in EMBEDDINGS)
            sampled = sample[slice(*np.searchsorted(sample, [start, stop]))] - start
            wording += [text and text[:READ_CHARACTERS] for text in part["text"].take(sampled).to_pylist()]
            start = stop
        return cls(selection, images, texts, sample, wording)

    def embeddings(self, rows: Tensor | np.ndarray, device: str = "cpu") -> tuple[Tensor, Tensor]:
        """[B, D] float32 twice."""
        return take(self.images, rows, device), take(self.texts, rows, device)


def take(matrix: np.ndarray, rows: Tensor | np.ndarray, device: str) -> Tensor:
    return torch.from_numpy(matrix[np.asarray(rows)]).to(device).float()


def repeat_weights(selection: Selection) -> np.ndarray:
    """A viral post is one piece of evidence, not thousands.

    Each duplicate group counts once, and within it the repeats of an image or a text share that image's or text's part.
    """
    groups = selection.duplicates

    def repeats(ids: np.ndarray) -> np.ndarray:
        _, inverse, counts = np.unique(groups * (ids.max() + 2) + ids + 1, return_inverse=True, return_counts=True)
        return counts[inverse]

    weights = 1 / np.maximum(
        repeats(selection.image_ids), np.where(selection.text_ids < 0, 1, repeats(selection.text_ids))
    )
    return (weights / np.bincount(groups, weights)[groups]).astype(np.float32)


def _matrix(n: int, width: int) -> np.ndarray:
    if 2 * n * width <= IN_MEMORY_BYTES:
        return np.zeros((n, width), dtype=np.float16)
    # The system's temporary folder may itself be in memory.
    with tempfile.TemporaryFile(dir=cache.folder("training")) as file:
        return np.memmap(file, np.float16, "w+", shape=(n, width))
