"""Recognise a corpus, and list the sources that workers will read."""

import fnmatch
import glob
import posixpath
import re
from array import array
from collections.abc import Iterator
from typing import Any

from vaeclip import storage
from vaeclip.corpus import published
from vaeclip.corpus.delimited import read_delimited
from vaeclip.corpus.images import is_image_name
from vaeclip.corpus.json_tables import read_json
from vaeclip.corpus.parquet import read_parquet
from vaeclip.corpus.rows import Reader, Source
from vaeclip.corpus.samples import read_sample_folder, read_tar
from vaeclip.corpus.spreadsheets import read_workbook
from vaeclip.errors import VaeclipError
from vaeclip.manifest import MANIFEST, WORK, own_files, read_manifest

READERS: dict[str, Reader] = {
    "delimited": read_delimited,
    "json": read_json,
    "workbook": read_workbook,
    "parquet": read_parquet,
    "tar": read_tar,
    "samples": read_sample_folder,
    "mediaeval": published.read_mediaeval,
    "weibo": published.read_weibo,
    "fakenewsnet-table": published.read_fakenewsnet_table,
    "fakenewsnet-crawl": published.read_fakenewsnet_crawl,
}
_BY_NAME = {
    "mediaeval": published.MEDIAEVAL_FILE,
    "weibo": published.WEIBO_FILE,
    "fakenewsnet-table": published.FAKENEWSNET_FILE,
    "delimited": re.compile(r"\.(csv|tsv|tab)(\.gz)?$", re.IGNORECASE),
    "json": re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE),
    "workbook": re.compile(r"\.(xlsx|xlsm)$", re.IGNORECASE),
    "parquet": re.compile(r"\.(parquet|pq)$", re.IGNORECASE),
    "tar": re.compile(r"\.tar(\.gz)?$", re.IGNORECASE),
}
# What exporters leave beside the data.
_BOOKKEEPING = re.compile(r"(^|/)(_[^/]*|[^/]*_stats\.json|dataset_(infos?|dict)\.json|state\.json)$")
_NOT_DATA = ("mlruns", "mlartifacts", "_temporary")  # the last holds the half-written parts of a Spark job
_FORMS = "CSV, TSV, JSON, JSON Lines, xlsx, Parquet or tar files, or images with captions in .txt files"


def find_sources(corpus: str) -> list[Source]:
    """The sources of a file, a folder or a glob, in name order."""
    entry = storage.info(corpus)
    if entry and entry["type"] != "directory":
        root, name = posixpath.split(corpus)
        kind = _format(name) or ("delimited" if name.lower().endswith((".txt", ".txt.gz")) else None)
        if kind is None:
            raise VaeclipError(f"Cannot tell the format of {corpus} from its name. A corpus is made of {_FORMS}.")
        return [_file(root, name, kind, entry)]
    if not entry and not glob.has_magic(corpus):
        raise VaeclipError(f"{corpus} does not exist.")
    sources = _in_folders(corpus, [""]) if entry else _matching(corpus)
    if not sources:
        raise VaeclipError(f"Found no posts in {corpus}. A corpus is made of {_FORMS}.")
    return sorted(_each_file_once(sources), key=lambda source: source.name)


def _each_file_once(sources: list[Source]) -> list[Source]:
    """A link such as `latest -> day1` gives a second path to the same posts. The path without a link is kept."""
    root = storage.canonical(sources[0].root or "/").rstrip("/")
    places = {source: storage.canonical(source.url) for source in sources}
    direct_first = sorted(sources, key=lambda s: (places[s] != f"{root}/{s.name}".rstrip("/"), s.name))
    return list({places[source]: source for source in reversed(direct_first)}.values())


def _format(name: str) -> str | None:
    return next((kind for kind, pattern in _BY_NAME.items() if pattern.search(name)), None)


def _file(root: str, name: str, kind: str, entry: dict[str, Any]) -> Source:
    if storage.is_local(root):  # a local listing may hold only names, or describe a link
        entry = storage.info(f"{root}/{name}") or {}
    if not entry:
        raise VaeclipError(f"{root}/{name} has gone, or is a broken link.")
    # Copying tools can keep a file's size and modification time, but not the time of its inode's last change.
    stamp = storage.stamp(entry)
    return Source(root, name, kind, entry["size"], None if stamp.endswith("-") else f"{stamp}-{entry.get('created')}")


def _matching(pattern: str) -> list[Source]:
    """The tables that a glob matches, or else all that is in the folders that it matches.

    fsspec's own glob passes over a folder that it fails to list, and so would lose its posts.
    """
    root = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
    tables: dict[str, Source] = {}
    matched: set[str] = set()
    folders = _Folders(root)
    level = {("", tuple(pattern.removeprefix(root).strip("/").split("/")))}
    while places := sorted(level):
        level = set()
        for (prefix, parts), (below, files, _) in zip(places, folders.contents([prefix for prefix, _ in places])):
            if parts[0] == "**":
                level |= {(inner, parts) for inner in folders.to_enter(prefix, below)}
                level.add((prefix, parts[1:] or ("*",)))
            elif parts[1:]:
                level |= {(f"{prefix}{name}/", parts[1:]) for name in fnmatch.filter(below, parts[0])}
            else:
                matched |= {f"{prefix}{name}/" for name in fnmatch.filter(below, parts[0])}
                for name in fnmatch.filter(files, parts[0]):
                    if (kind := _format(prefix + name)) or name.endswith(".txt"):
                        tables[prefix + name] = _file(root, prefix + name, kind or "delimited", files[name])
    if not tables:
        return _in_folders(root, sorted(matched))
    indexed = _in_folders(root, sorted(folder for folder in matched if f"{folder[:-1]}.parquet" in tables))
    return _without_indexes([*tables.values(), *(source for source in indexed if source.format == "samples")])


def _in_folders(root: str, level: list[str]) -> list[Source]:
    sources: dict[str, Source] = {}
    folders = _Folders(root)
    while prefixes := level:
        level = []
        for prefix, (below, files, sidecars) in zip(prefixes, folders.contents(prefixes)):
            if _is_crawl(f"{root}/{prefix}", below):
                sources[prefix] = Source(root, prefix, "fakenewsnet-crawl", len(below) * 2**12)
                continue
            level += folders.to_enter(prefix, below)
            if sidecars:
                sources[prefix] = Source(root, prefix, "samples", sidecars * 2**12)
            for name, entry in files.items():
                if kind := _format(prefix + name):
                    sources[prefix + name] = _file(root, prefix + name, kind, entry)

    if known := [source for source in sources.values() if source.format in ("mediaeval", "weibo")]:
        # MediaEval ships its test posts twice, with and without labels.
        return [source for source in known if source.name.replace(".txt", "_groundtruth.txt") not in sources]
    crawls = [source for source in sources.values() if source.format == "fakenewsnet-crawl"]
    return crawls or _without_indexes(list(sources.values()))


def _without_indexes(sources: list[Source]) -> list[Source]:
    """img2dataset writes 00000.parquet to describe 00000.tar or 00000/."""
    described = {re.sub(r"(\.tar(\.gz)?|/)$", ".parquet", s.name) for s in sources if s.format in ("tar", "samples")}
    return [source for source in sources if source.format != "parquet" or source.name not in described]


def _is_crawl(folder: str, below: list[str]) -> bool:
    return folder.endswith(("/fake/", "/real/")) and any(
        storage.info(f"{folder}{name}/{published.FAKENEWSNET_ARTICLE}") for name in below[:50]
    )


class _Folders:
    """Lists the folders of a corpus from the top down, leaving out the files that vaeclip wrote there."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.links = storage.FolderLinks()
        self.our_files: set[str] = set()

    def to_enter(self, prefix: str, below: list[str]) -> list[str]:
        inner = (prefix + name for name in below if name not in _NOT_DATA)
        return [f"{folder}/" for folder in inner if self.links.leads_somewhere_new(f"{self.root}/{folder}")]

    def contents(self, prefixes: list[str]) -> Iterator[tuple[list[str], dict[str, Any], int]]:
        """For each folder: its subfolders, the files that may be tables, and how many are the sidecars of an image."""
        urls = [f"{self.root}/{prefix}".rstrip("/") for prefix in prefixes]
        for prefix, url, entries in zip(prefixes, urls, storage.map_urls(storage.scan, urls)):
            below, files, image_stems = [], {}, array("q")  # eight bytes an image, since there may be millions
            for name, entry in entries:
                if entry["type"] == "directory":
                    below.append(name)
                elif is_image_name(name):
                    image_stems.append(hash(name.rpartition(".")[0]))
                else:
                    files[name] = entry
            if MANIFEST in files:
                self.our_files.update(prefix + name for name in own_files(url, read_manifest(url)))
            files = {name: entry for name, entry in files.items() if prefix + name not in self.our_files}
            stems = {name: hash(name.rpartition(".")[0]) for name in files if name.lower().endswith((".txt", ".json"))}
            shared = set(stems.values()).intersection(image_stems)
            others = [name for name in files if stems.get(name) not in shared]
            tables = {name: files[name] for name in others if not _BOOKKEEPING.search(name)}
            yield sorted(set(below) - {WORK}), tables, len(files) - len(others)
