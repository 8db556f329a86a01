"""Outputs with one part for each part of a store: scores, matches and column groups.

A rerun computes only what has changed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from vaeclip import storage
from vaeclip.manifest import DerivedPart, MatchesPart, PartsManifest, ScoresPart
from vaeclip.store.column_groups import ColumnGroup, PartReader
from vaeclip.store.columns import count_values
from vaeclip.store.group_reuse import OutdatedParts
from vaeclip.store.parts import write_part
from vaeclip.store.reader import Store, derived_name
from vaeclip.store.resume import Summarise, WrittenPart, earlier_work, files_of
from vaeclip.store.writer import Writer

D = TypeVar("D", bound=DerivedPart)


@dataclass(frozen=True, kw_only=True)
class PartTask:
    """One part to compute."""

    source: PartReader
    rows: int
    name: str
    target: str  # the URL at which to write it
    stamp: str | None  # of all that it is computed from

    def write(self, table: pa.Table, summarise: Summarise[D], **metadata: str) -> WrittenPart[D]:
        """The part itself records its source, because a job may be killed before it writes the manifest."""
        table = table.replace_schema_metadata({"source": self.stamp or ""} | metadata)
        return WrittenPart(summarise(self.name, table), write_part(self.target, table))


class DerivedParts(Generic[D]):
    """The parts of one output: those that earlier runs have finished, and tasks for the others."""

    def __init__(
        self,
        store: Store,
        writer: Writer,
        summarise: Summarise[D],
        suffix: str = ".parquet",
        other_input: Callable[[str], str] = lambda part: "",
        is_final: Callable[[D], bool] = lambda entry: True,
    ) -> None:
        """`other_input` gives, for a part of the store, a digest of all else that its derived part depends on.

        A part that is up to date is still computed again unless it `is_final`.
        """
        self.writer = writer
        sources = {derived_name(part.name, suffix): part for part in store.manifest.parts}
        self.names = list(sources)
        stamps = {
            name: stamp_of(store.output.checksum(part.name), other_input(part.name)) for name, part in sources.items()
        }
        self.earlier = earlier = earlier_work(writer, summarise)
        self.damaged = [name for name in earlier.damaged if name in sources]
        # A store's part keeps its name when it is repaired or encoded in another precision, but not its checksum.
        self.finished = {
            name: part
            for name, part in earlier.parts.items()
            if name in sources and part.entry.source == stamps[name] and is_final(part.entry)
        }
        targets = writer.begin(self.names)
        for name, url in earlier.urls.items():  # an outdated part in the draft must not be published as the new one
            if name not in self.finished and storage.is_within(url, writer.draft):
                storage.remove_file(url)
        self.tasks = [
            PartTask(
                source=store.reader(source.name), rows=source.rows, name=name, target=targets[name], stamp=stamps[name]
            )
            for name, source in sources.items()
            if name not in self.finished
        ]

    @property
    def rows_to_do(self) -> int:
        return sum(task.rows for task in self.tasks)

    def outdated_urls(self) -> list[str]:
        """Of the published parts that stay as they are until this run's parts take their place."""
        kept = {url for url in self.earlier.urls.values() if not storage.is_within(url, self.writer.draft)}
        kept -= {task.target for task in self.tasks}
        return [url for name, url in self.earlier.urls.items() if url in kept and name not in self.finished]

    def add(self, parts: list[WrittenPart[D]]) -> int:
        """Take in parts that have been written. Returns their number of rows."""
        self.writer.lock.check_cheaply()
        self.finished |= {part.entry.name: part for part in parts}
        return sum(part.entry.rows for part in parts)

    def publish(self, schema: type[PartsManifest], other_files: Sequence[str] = (), **fields: Any) -> None:
        parts = [self.finished[name] for name in self.names]
        manifest = schema.model_validate({"parts": [part.entry for part in parts]} | fields)
        self.writer.publish(manifest, files_of(parts) | dict.fromkeys(other_files))


def refuse_other_store(writer: Writer, store: Store, overwrite: bool) -> None:
    """A store that has only moved still has every part that the output was computed from."""
    parts = {name for name in writer.present() if name.startswith("part-")} if writer.moved and not overwrite else set()
    if parts - set(map(derived_name, store.parts)):
        raise writer.other_job_error(["source"])


def stamp_of(checksum: str | None, other_input: str) -> str | None:
    return f"{checksum} {other_input}" if other_input else checksum


def summarise_derived_part(name: str, table: pa.Table) -> DerivedPart:
    source = (table.schema.metadata or {}).get(b"source", b"").decode()
    return DerivedPart(name=name, rows=len(table), source=source or None)


def summarise_scores_part(name: str, table: pa.Table) -> ScoresPart:
    return ScoresPart(
        **summarise_derived_part(name, table).model_dump(),
        status=count_values(table["status"]),
        predictions=count_values(table["prediction"]),
    )


def summarise_matches_part(name: str, table: pa.Table) -> MatchesPart:
    is_confirmed_best = pc.and_(table["confirmed"], pc.equal(table["rank"], 1))
    return MatchesPart(
        **summarise_derived_part(name, table).model_dump(),
        confirmed=count_values(table["kind"].filter(is_confirmed_best)),
        unchecked=int(table.schema.metadata[b"unchecked"]),
    )


def write_group_part(
    group: ColumnGroup, task: PartTask, outdated: OutdatedParts | None = None
) -> WrittenPart[DerivedPart]:
    """Compute one part of a column group. Its stored part may be damaged, so that is not read."""
    source = PartReader(task.source.url, task.source.checksum)
    if outdated is None:
        return task.write(source.read(list(group.columns), [group]), summarise_derived_part)
    posts = source.read([name for column in group.columns.values() for name in column.needs])
    return task.write(outdated.values_for(posts, group), summarise_derived_part)
