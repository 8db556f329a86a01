"""A worker's copy of the posts that it trains and validates on."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from vaeclip import cache
from vaeclip.copies.splits import TEST
from vaeclip.features.batch import BATCH_COLUMNS, MODALITIES, RAW_TEXT_CHARACTERS, Batch
from vaeclip.store.column_groups import ColumnGroup, columns_of
from vaeclip.store.columns import embedding_matrices
from vaeclip.training.selection import Selection

IN_MEMORY_BYTES = 2**28  # a larger matrix is mapped from local disk
LARGEST_SAMPLE = 50_000
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class TrainingData:
    """Posts are named by their positions in `selection`."""

    selection: Selection
    embeddings: dict[str, np.ndarray]  # by modality: [N, D] float16, with zeros where a post lacks it
    # Linear models and the calibrator are fitted in one piece, so in a large set they see only a sample.
    sample: np.ndarray  # ascending positions
    sample_columns: pa.Table  # the sample's `text`, and the columns of the model's column groups
    hidden: Sequence[str] = ()  # modalities that the model may not look at

    @classmethod
    def load(cls, selection: Selection, groups: Sequence[ColumnGroup] = ()) -> "TrainingData":
        """Test posts are never read."""
        selection = selection.take(selection.splits != TEST)
        store, n = selection.store, len(selection.rows)
        embeddings = {modality: _empty_matrix(n, store.width) for modality in MODALITIES}
        sample = np.sort(np.random.default_rng(0).permutation(n)[:LARGEST_SAMPLE])
        sampled_parts, start = [], 0
        for part in store.take(selection.rows, [*BATCH_COLUMNS, *columns_of(groups)], groups):
            stop = start + len(part)
            for modality, matrix in embedding_matrices(part, store.width).items():
                embeddings[modality][start:stop] = matrix
            first, last = np.searchsorted(sample, [start, stop])
            sampled = part.select(["text", *columns_of(groups)]).take(sample[first:last] - start)
            texts = pc.utf8_slice_codeunits(sampled["text"], 0, RAW_TEXT_CHARACTERS)
            sampled_parts.append(sampled.set_column(0, "text", texts))
            start = stop
        return cls(selection, embeddings, sample, pa.concat_tables(sampled_parts).combine_chunks())

    def hiding(self, modalities: Sequence[str]) -> "TrainingData":
        return replace(self, hidden=modalities)

    def present(self, rows: np.ndarray) -> dict[str, Tensor]:
        """For each modality, which of these posts have it and may show it."""
        return {
            modality: torch.from_numpy((ids[rows] >= 0) & (modality not in self.hidden))
            for modality, ids in self.selection.ids.items()
        }

    def having(self, rows: np.ndarray, *modalities: str) -> np.ndarray:
        """Those of `rows` that have all of these modalities."""
        for modality in modalities:
            rows = rows[self.present(rows)[modality].numpy()]
        return rows

    def embedding(self, modality: str, rows: Tensor | np.ndarray, device: str) -> Tensor:
        """[B, D] float32."""
        values = torch.from_numpy(self.embeddings[modality][np.asarray(rows)]).to(device).float()
        return torch.zeros_like(values) if modality in self.hidden else values

    def batch(self, rows: Tensor | np.ndarray, device: str = "cpu", modalities: Sequence[str] = MODALITIES) -> Batch:
        """Any posts, with only the embeddings of `modalities`."""
        return Batch(
            embeddings={modality: self.embedding(modality, rows, device) for modality in modalities},
            present={modality: mask.to(device) for modality, mask in self.present(np.asarray(rows)).items()},
        )

    def sample_batch(self, positions: np.ndarray, modalities: Sequence[str] = MODALITIES) -> Batch:
        """The posts at these positions in the sample, with all their columns."""
        batch = self.batch(self.sample[positions], modalities=modalities)
        return replace(batch, columns=self.sample_columns.take(positions))


def in_blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))


def _empty_matrix(n: int, width: int) -> np.ndarray:
    if 2 * n * width <= IN_MEMORY_BYTES:
        return np.zeros((n, width), dtype=np.float16)
    # The system's temporary folder may itself be in memory.
    with tempfile.TemporaryFile(dir=cache.folder("training")) as file:
        return np.memmap(file, np.float16, "w+", shape=(n, width))
