"""A finished store, read a part at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from vaeclip import hashing, storage
from vaeclip.corpus.columns import find_column
from vaeclip.errors import VaeclipError
from vaeclip.manifest import ColumnGroupManifest, EncoderIdentity, ModelManifest, StoreManifest, read_manifest
from vaeclip.store import column_groups
from vaeclip.store.column_groups import ColumnGroup, PartReader, StoredGroupPart
from vaeclip.store.outputs import Output, open_output
from vaeclip.store.parts import add_counts, read_parts, read_table


class Store:
    def __init__(self, url: storage.PathLike) -> None:
        self.url = storage.absolute(url)
        self.output = open_output(self.url, StoreManifest)
        self.manifest = self.output.manifest
        self.encoder = self.manifest.encoder
        self.width = self.encoder.width
        self.parts = [part.name for part in self.manifest.parts]
        self.rows = sum(part.rows for part in self.manifest.parts)
        self.digest = hashing.digest(self.parts, self.encoder.weights)  # a part's name stands for its posts

    def status_counts(self) -> Counter[str]:
        return add_counts(part.status for part in self.manifest.parts)

    def may_have(self, modality: str) -> bool:
        """False if no post has or names an image, or a text."""
        return any(f"no_{modality}" not in status.split(",") for status in self.status_counts())

    def keeps(self, group: ColumnGroup) -> bool:
        """Whether all of a group is stored. Readers compute what is not, each time."""
        stored = (self.reader(part).stored_groups.get(group.name) for part in self.parts)
        return all(each and each.identity == group.identity for each in stored)

    def headers(self, role: str) -> list[str]:
        """What the corpus called its column of ids or of labels. Stores from before 0.3.0 know only a named one."""
        named = self.manifest.job.get(f"{role}_column")
        return self.manifest.headers.get(role) or ([named] if named else [])

    def column(self, name: str) -> str:
        """The store's spelling of a column that the user names."""
        return stored_column(name, self.manifest.carried, self.url)

    def check_encoder(self, model: Output[ModelManifest]) -> None:
        self.check_same_encoder(model.manifest.encoder, f"The model {model.url}")

    def check_same_encoder(self, needed: EncoderIdentity, subject: str) -> None:
        if needed.weights != self.encoder.weights:
            raise VaeclipError(
                f"{subject} needs the encoder {needed.name} (weights {needed.weights[:12]}), but "
                f"{self.url} was embedded with {self.encoder.name} (weights {self.encoder.weights[:12]}). "
                "Embed the corpus with that encoder."
            )

    def read(self, part: str, columns: list[str]) -> pa.Table:
        return read_table(self.output, part, columns)

    def scan(self, columns: list[str]) -> Iterator[pa.Table]:
        return read_parts(self.output, columns)

    def reader(self, part: str) -> PartReader:
        checksum = self.output.checksum(part)
        name = derived_name(part, column_groups.SUFFIX)
        stored_groups = {
            group: StoredGroupPart(output.manifest.job, f"{output.url}/{name}")
            for group, (output, sources) in self._column_groups.items()
            if name in sources and sources[name] == checksum
        }
        return PartReader(f"{self.url}/{part}", checksum, stored_groups)

    def locate(self, rows: np.ndarray) -> list[tuple[PartReader, np.ndarray]]:
        """The parts that hold `rows`, each with the positions in it. `rows` ascend, and count across parts."""
        starts = np.cumsum([0, *(part.rows for part in self.manifest.parts)])
        by_part = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        return [
            (self.reader(part), some - start) for part, start, some in zip(self.parts, starts, by_part) if len(some)
        ]

    def take(self, rows: np.ndarray, columns: list[str], groups: Sequence[ColumnGroup] = ()) -> Iterator[pa.Table]:
        """Ascending `rows`, as one table for each part that holds any. `columns` may belong to `groups`."""
        located = {reader.url: (reader, positions) for reader, positions in self.locate(rows)}

        def read(url: str) -> pa.Table:
            reader, positions = located[url]
            return reader.read(columns, groups, positions)

        return storage.map_urls(read, list(located))

    def rows_at(self, rows: np.ndarray, columns: list[str], groups: Sequence[ColumnGroup] = ()) -> pa.Table:
        """`rows` as one table, in the order given."""
        ascending, order = np.unique(rows, return_inverse=True)
        return pa.concat_tables(self.take(ascending, columns, groups)).take(order)

    @cached_property
    def _column_groups(self) -> dict[str, tuple[Output[ColumnGroupManifest], dict[str, str | None]]]:
        """Each finished group by name, with the checksum of the store's part that each of its parts came from."""
        folder, groups = f"{self.url}/{column_groups.FOLDER}", {}
        for name in storage.visible(folder):
            manifest = read_manifest(f"{folder}/{name}")
            if isinstance(manifest, ColumnGroupManifest) and manifest.complete:
                groups[name] = Output(f"{folder}/{name}", manifest), {part.name: part.source for part in manifest.parts}
        return groups


def is_meant_as_store(url: str) -> bool:
    """A corpus's folder may hold a report too. Any other output is a store or a mistake, which `Store` names."""
    manifest = read_manifest(url)
    if manifest is None:
        return False
    return manifest.kind not in ("audit", "evaluation", "search") or read_manifest(f"{url}/store") is not None


def derived_name(part: str, suffix: str = ".parquet") -> str:
    """The name of the part that has the same rows as a store's part, in another output."""
    return part.rpartition(".")[0] + suffix


def stored_column(name: str, carried: list[str], where: str) -> str:
    columns = ["id", "label", "split", "group", "status", *carried]
    found = find_column(columns, f"source_{name}") or find_column(columns, name)
    if not found:
        raise VaeclipError(f"{where} has no column {name!r}. Its columns: {columns}.")
    return found[0]
