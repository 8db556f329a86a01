"""Posts or known items, with all that matching compares."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from vaeclip.copies.lookup import Fingerprints
from vaeclip.copies.vectors import as_float32
from vaeclip.copies.wording import count_wording
from vaeclip.corpus.times import parse_times, times_in_texts
from vaeclip.features.fingerprints import FINGERPRINTS, LOOKUP_COLUMNS
from vaeclip.features.sentences import MEANING, joined_texts
from vaeclip.hashing import hash63
from vaeclip.store.column_groups import ColumnGroup, PartReader
from vaeclip.store.columns import embedding_matrix, present

IMAGE = "image_embedding"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What matching reads of one store."""

    root: str  # the folder that its image references are relative to
    image_width: int | None  # None if the other side has no images to compare them with
    sentences: ColumnGroup | None
    time_column: str | None
    describing: Sequence[str] = ()  # carried columns that say the text's claim in other words
    other_columns: Sequence[str] = ()

    @property
    def widths(self) -> dict[str, int]:
        """Of each column of vectors that is compared."""
        widths = {IMAGE: self.image_width} if self.image_width else {}
        return widths | ({MEANING: self.sentences.encoder.width} if self.sentences and self.sentences.encoder else {})

    @property
    def groups(self) -> list[ColumnGroup]:
        return [FINGERPRINTS, *filter(None, [self.sentences])]

    @property
    def columns(self) -> list[str]:
        carried = filter(None, [self.time_column, *self.describing, *self.other_columns])
        return list(dict.fromkeys(["id", "key", "label", "text", "images", *LOOKUP_COLUMNS, *self.widths, *carried]))

    def read(self, parts: Sequence[PartReader]) -> "Items":
        return Items(pa.concat_tables(part.read(self.columns, self.groups) for part in parts), self)


class Items:
    def __init__(self, table: pa.Table, layout: Layout) -> None:
        self.layout = layout
        self.vectors = {name: as_float32(embedding_matrix(table[name], width)) for name, width in layout.widths.items()}
        self.has_vector = {name: present(table[name]) for name in self.vectors}
        self.table = table.drop_columns(list(self.vectors)).combine_chunks()
        self.fingerprints = Fingerprints(self.table)
        labels = self.table["label"].fill_null("").combine_chunks()
        self.labels = labels.dictionary_encode().indices.to_numpy()  # equal numbers for equal labels

    def __len__(self) -> int:
        return len(self.table)

    def count_wording(self) -> csr_array:
        return count_wording(self._texts())

    @cached_property
    def content_of_texts(self) -> np.ndarray:
        """A hash that is equal for two items whose meaning and wording are."""
        return np.array(list(map(hash63, self._texts())), np.uint64)

    @cached_property
    def times(self) -> np.ndarray:
        """In seconds, or NaN."""
        column = self.layout.time_column
        return parse_times(self.table[column]) if column else times_in_texts(self.table["text"])

    def _texts(self) -> list[str]:
        return joined_texts(self.table.select(["text", *self.layout.describing]))
