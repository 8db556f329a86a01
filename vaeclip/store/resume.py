"""The parts that earlier runs of a job have left."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import pyarrow as pa

from vaeclip import storage
from vaeclip.errors import DamagedFile
from vaeclip.manifest import Files, Part, PartsManifest
from vaeclip.store.parts import check_embeddings, read_part
from vaeclip.store.writer import Writer, drafted_files

P = TypeVar("P", bound=Part)
Summarise = Callable[[str, pa.Table], P]  # a part's name and content -> its entry in the manifest


@dataclass(frozen=True)
class WrittenPart(Generic[P]):
    entry: P
    checksum: str


@dataclass(frozen=True)
class EarlierWork(Generic[P]):
    parts: dict[str, WrittenPart[P]]  # those that are whole, by name
    urls: dict[str, str]  # each is in the output folder or in the draft
    intact: dict[str, str]  # the checksums of all published files that are whole
    damaged: list[str]


def earlier_work(writer: Writer, summarise: Summarise[P]) -> EarlierWork[P]:
    """A published part is checked against its checksum. One that a stopped run left has none yet, and is read."""
    intact = writer.intact()
    damaged = writer.damaged(intact)
    published = cast(list[P], writer.manifest.parts) if isinstance(writer.manifest, PartsManifest) else []
    parts = {entry.name: WrittenPart(entry, intact[entry.name]) for entry in published if entry.name in intact}
    urls = {name: f"{writer.url}/{name}" for name in parts}

    unchecked = _parts_without_checksums(writer)

    def inspect(url: str) -> WrittenPart[P] | None:
        try:
            table = read_part(url)
            check_embeddings(url, table)
        except DamagedFile:
            return None
        return WrittenPart(summarise(unchecked[url], table), storage.file_checksum(url) or "")

    for (url, name), part in zip(unchecked.items(), storage.map_urls(inspect, list(unchecked))):
        if part:
            parts[name], urls[name] = part, url
            continue
        damaged.append(name)
        if storage.is_within(url, writer.draft):
            storage.remove_file(url)
    return EarlierWork(parts, urls, intact, sorted(damaged))


def files_of(parts: Iterable[WrittenPart[P]]) -> Files:
    return {part.entry.name: part.checksum for part in parts}


def _parts_without_checksums(writer: Writer) -> dict[str, str]:
    """The URL of each, with its name. One in the draft replaces one of the same name in the folder."""
    own = writer.own if writer.same_job else {}
    urls = {name: f"{writer.url}/{name}" for name in writer.present() if name in own and not own[name]}
    urls |= drafted_files(writer.draft)
    return {url: name for name, url in urls.items() if name.startswith("part-")}
