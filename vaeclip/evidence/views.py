"""Views: ways to turn posts into a matrix for a linear model. Rows have about unit length, or are zeros."""

from typing import ClassVar

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import normalize

from vaeclip.evidence.logistic import Matrix
from vaeclip.evidence.ngrams import BUCKETS, count_ngrams
from vaeclip.features.batch import Batch


class View(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.size = width  # the number of its features

    def fit(self, batch: Batch, weights: np.ndarray) -> None:
        """Learn what needs no labels, such as a mean, into buffers."""

    def forward(self, batch: Batch) -> Matrix:
        raise NotImplementedError


class EmbeddingView(View):
    """The centred embeddings of some modalities, side by side."""

    modalities: ClassVar[tuple[str, ...]]
    means: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width * len(self.modalities))
        self.register_buffer("means", torch.zeros(len(self.modalities), width))

    def fit(self, batch: Batch, weights: np.ndarray) -> None:
        self.means.copy_(torch.stack([batch.mean(modality, weights) for modality in self.modalities]))

    def centred(self, batch: Batch) -> list[Tensor]:
        return [batch.centred(modality, mean) for modality, mean in zip(self.modalities, self.means)]

    def forward(self, batch: Batch) -> Matrix:
        centred = self.centred(batch)
        return (centred[0] if len(centred) == 1 else torch.cat(centred, dim=1)).numpy()


class ImageView(EmbeddingView):
    modalities = ("image",)


class TextView(EmbeddingView):
    modalities = ("text",)


class BothView(EmbeddingView):
    modalities = ("image", "text")


class ProductView(BothView):
    """The two embeddings multiplied element by element. A linear model of it is a weighted cosine."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.size = width

    def forward(self, batch: Batch) -> Matrix:
        images, texts = self.centred(batch)
        return normalize(images * texts).numpy()


class NgramView(View):
    """TF-IDF of character n-grams. Those that occur in only one training text are left out."""

    idf: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(BUCKETS)
        self.register_buffer("idf", torch.zeros(BUCKETS))

    def fit(self, batch: Batch, weights: np.ndarray) -> None:
        texts_with = np.bincount(count_ngrams(batch.raw_texts).indices, minlength=BUCKETS)
        idf = 1 + np.log(len(batch) / texts_with.clip(1))
        self.idf.copy_(torch.from_numpy(np.where(texts_with > 1, idf, 0)))

    def forward(self, batch: Batch) -> Matrix:
        matrix = count_ngrams(batch.raw_texts)
        matrix.data *= self.idf.numpy()[matrix.indices]
        squares = csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)
        lengths = squares.sum(1) ** 0.5
        matrix.data /= np.repeat(lengths.clip(1e-9), np.diff(matrix.indptr))
        return matrix
