"""The parts that earlier runs of a job have left, and publishing them together with new ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from vaeclip import storage
from vaeclip.errors import DamagedFile
from vaeclip.manifest import Files
from vaeclip.store.parts import check_embeddings, read_part
from vaeclip.store.writer import Writer, drafted_files

Entry = dict[str, Any]  # what the manifest says of a part, and its "checksum"


@dataclass(frozen=True)
class EarlierWork:
    entries: dict[str, Entry]  # of the parts that are whole, by name
    urls: dict[str, str]  # each is in the output folder or in the draft
    intact: dict[str, str]  # the checksums of all published files that are whole
    damaged: list[str]


def earlier_work(writer: Writer, summarise: Callable[[str, pa.Table], Entry]) -> EarlierWork:
    """A published part is checked against its checksum. One that a stopped run left has none yet, and is read."""
    intact = writer.intact()
    recorded = (writer.manifest or {}).get("parts", [])
    entries = {part["name"]: part | {"checksum": intact[part["name"]]} for part in recorded if part["name"] in intact}
    urls = {name: f"{writer.url}/{name}" for name in entries}
    own = writer.own if writer.same_job else {}
    damaged = writer.damaged(intact)

    unrecorded = {name: f"{writer.url}/{name}" for name in writer.present() if name in own and not own[name]}
    unrecorded |= drafted_files(writer.draft)
    unrecorded = {name: url for name, url in unrecorded.items() if name.startswith("part-")}

    names = {url: name for name, url in unrecorded.items()}

    def inspect(url: str) -> Entry | None:
        try:
            part = read_part(url)
            check_embeddings(url, part)
        except DamagedFile:
            return None
        return summarise(names[url], part) | {"checksum": storage.file_checksum(url)}

    for (url, name), entry in zip(names.items(), storage.map_urls(inspect, list(names))):
        if entry:
            entries[name], urls[name] = entry, url
            continue
        damaged.append(name)
        if storage.is_within(url, writer.draft):
            storage.remove_file(url)
    return EarlierWork(entries, urls, intact, sorted(damaged))


def publish_parts(writer: Writer, entries: list[Entry], other_files: Files, **fields: Any) -> None:
    files = {entry["name"]: entry["checksum"] for entry in entries} | other_files
    parts = [{name: value for name, value in entry.items() if name != "checksum"} for entry in entries]
    writer.publish(files, parts=parts, **fields)
