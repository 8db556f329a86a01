"""Reuse a costly group's values for rows that have only moved. One new row at the top of a table moves them all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip import storage
from vaeclip.hashing import hash63
from vaeclip.store.column_groups import ColumnGroup, columns_of, with_group_columns
from vaeclip.store.parts import read_part

INPUTS = "_inputs"  # a column of such a group's parts: a hash of all that the row's values are computed from
_SAMPLED_ROWS = 64  # of each outdated part


@dataclass(frozen=True)
class OutdatedParts:
    """A sample of each part's rows is enough to tell which of them a new part overlaps."""

    urls: Sequence[str]
    samples: np.ndarray  # [part, `_SAMPLED_ROWS`] of `INPUTS`

    @classmethod
    def read(cls, urls: list[str]) -> "OutdatedParts":
        def sample(url: str) -> np.ndarray:
            return np.resize(np.unique(read_part(url, [INPUTS])[INPUTS]), _SAMPLED_ROWS)

        return cls(urls, np.array(list(storage.map_urls(sample, urls)), np.int64).reshape(-1, _SAMPLED_ROWS))

    def values_for(self, posts: pa.Table, group: ColumnGroup) -> pa.Table:
        """The group's columns and `INPUTS`. `posts` has the columns that the group needs, and no others."""
        inputs = pa.array([hash63(repr(row)) for row in posts.to_pylist()], pa.int64())
        # A common row, such as an empty text, is in many parts. So each sampled hash calls for one part at most.
        hashes, first_places = np.unique(self.samples, return_index=True)
        overlapping = np.unique(first_places[np.isin(hashes, inputs)] // _SAMPLED_ROWS)
        tables = [read_part(self.urls[part]) for part in overlapping]

        is_new = ~np.isin(inputs, pa.chunked_array([table[INPUTS].combine_chunks() for table in tables], pa.int64()))
        computed = with_group_columns(posts.filter(is_new), [group]).select(columns_of([group]))
        found = pa.concat_tables([computed.append_column(INPUTS, inputs.filter(is_new)), *tables])
        return found.take(pc.index_in(inputs, found[INPUTS].combine_chunks()))
