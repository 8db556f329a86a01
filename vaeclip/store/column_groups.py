"""Column groups: features that are computed from a store's own columns, and kept beside its parts.

A group lies in `STORE/_columns/NAME/`, with a manifest of its own and one part for each part of the store. It only
saves work. Where a group or one of its parts is missing or outdated, a reader computes the same values.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from vaeclip.errors import VaeclipError
from vaeclip.manifest import EncoderIdentity
from vaeclip.store.parts import read_part

FOLDER = "_columns"
SUFFIX = ".columns"  # the parts are Parquet, but a reader of `STORE/**/*.parquet` must not take them for posts


class Column(NamedTuple):
    needs: list[str]  # columns of the store
    # It gives one value a row, which must not depend on the other rows. Columns that come from one pass share one
    # function, which returns them all as a table.
    compute: Callable[[pa.Table], pa.Array | pa.Table]


@dataclass(frozen=True, kw_only=True)
class ColumnGroup:
    name: str
    version: int | str  # change it whenever the values would change, and stored ones are no longer used
    columns: dict[str, Column]
    encoder: EncoderIdentity | None = None  # the model that computes them, if there is one

    def __post_init__(self) -> None:
        if not self.name.isidentifier():
            raise VaeclipError(f"The column group {self.name!r} needs a name of letters, digits and underscores.")

    @property
    def identity(self) -> dict[str, Any]:
        """What the group's manifest records as its job."""
        return {"name": self.name, "version": self.version, "columns": list(self.columns)}


class StoredGroupPart(NamedTuple):
    identity: dict[str, Any]
    url: str


@dataclass(frozen=True)
class PartReader:
    """All that a worker needs to read one part of a store, with the columns of its groups."""

    url: str
    checksum: str | None
    stored_groups: dict[str, StoredGroupPart] = field(default_factory=dict)  # by name, if they are up to date

    def read(
        self, columns: Sequence[str], groups: Sequence[ColumnGroup] = (), rows: np.ndarray | None = None
    ) -> pa.Table:
        """`columns` are the store's own, or belong to `groups`. Without `rows`, the whole part is read."""
        own = list(dict.fromkeys(columns))
        files: dict[str, list[str]] = {}
        to_compute: dict[str, Column] = {}
        for group in groups:
            wanted = [name for name in own if name in group.columns]
            own = [name for name in own if name not in wanted]
            stored = self.stored_groups.get(group.name)
            if wanted and stored and stored.identity == group.identity:
                files[stored.url] = wanted
            else:
                to_compute |= {name: group.columns[name] for name in wanted}

        def selected(table: pa.Table) -> pa.Table:
            return table if rows is None else table.take(rows)

        inputs = [name for column in to_compute.values() for name in column.needs]
        posts = selected(read_part(self.url, list(dict.fromkeys(own + inputs)), self.checksum))
        found = {name: posts[name] for name in own}
        found |= _compute(to_compute, posts)
        for url, names in files.items():
            stored_columns = selected(read_part(url, names))
            found |= {name: stored_columns[name] for name in names}
        return pa.table({name: found[name] for name in columns})


def columns_of(groups: Collection[ColumnGroup]) -> list[str]:
    return [name for group in groups for name in group.columns]


def with_group_columns(posts: pa.Table, groups: Collection[ColumnGroup]) -> pa.Table:
    """Compute those of the groups' columns that a table in memory lacks."""
    for group in groups:
        lacking = {name: column for name, column in group.columns.items() if name not in posts.column_names}
        for name, values in _compute(lacking, posts).items():
            posts = posts.append_column(name, values)
    return posts


def _compute(columns: dict[str, Column], posts: pa.Table) -> dict[str, pa.Array]:
    found: dict[str, pa.Array] = {}
    for name, column in columns.items():
        if name in found:
            continue
        if lacking := [needed for needed in column.needs if needed not in posts.column_names]:
            raise VaeclipError(f"The column {name!r} is computed from {lacking[0]!r}, which these posts do not have.")
        values = column.compute(posts.select(column.needs))
        if len(values) != len(posts):
            raise VaeclipError(f"The column {name!r} has {len(values):,} values for {len(posts):,} posts.")
        found |= dict(zip(values.column_names, values.columns)) if isinstance(values, pa.Table) else {name: values}
    return {name: found[name] for name in columns}
