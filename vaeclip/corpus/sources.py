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
from vaeclip.corpus.formats import format_of
from vaeclip.corpus.images import is_image_name
from vaeclip.corpus.rows import Source
from vaeclip.errors import VaeclipError
from vaeclip.manifest import MANIFEST, read_manifest
from vaeclip.ownership import WORK, own_files

# What exporters leave beside the data.
_BOOKKEEPING = re.compile(r"(^|/)(_[^/]*|[^/]*_stats\.json|dataset_(infos?|dict)\.json|state\.json)$")
_NOT_DATA = ("mlruns", "mlartifacts", "_temporary")  # the last holds the half-written parts of a Spark job
_SMALL_FILE_BYTES = 4096  # what each file adds to the size of a folder, which decides where it is read
_FORMS = "CSV, TSV, JSON, JSON Lines, xlsx, Parquet or tar files, or images, with any captions in .txt files"


def find_sources(corpus: str) -> list[Source]:
    """The sources of a file, a folder or a glob, in name order."""
    entry = storage.info(corpus)
    if entry and entry["type"] != "directory":
        root, name = posixpath.split(corpus)
        kind = format_of(name) or ("delimited" if name.lower().endswith((".txt", ".txt.gz")) else None)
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

    def is_behind_link(source: Source) -> bool:
        return places[source] != f"{root}/{source.name}".rstrip("/")

    kept: dict[str, Source] = {}
    for source in sorted(sources, key=lambda source: (is_behind_link(source), source.name)):
        kept.setdefault(places[source], source)
    return list(kept.values())


def _file(root: str, name: str, kind: str, entry: dict[str, Any]) -> Source:
    if storage.is_local(root):  # a local listing may hold only names, or describe a link
        entry = storage.info(f"{root}/{name}") or {}
    if not entry:
        raise VaeclipError(f"{root}/{name} has gone, or is a broken link.")
    # Copying tools can keep a file's size and modification time, but not the time of its inode's last change.
    stamp = storage.stamp(entry)
    has_version = not stamp.endswith("-")
    return Source(root, name, kind, entry["size"], f"{stamp}-{entry.get('created')}" if has_version else None)


def _matching(pattern: str) -> list[Source]:
    """The tables that a glob matches, or else all that is in the folders that it matches.

    fsspec's own glob passes over a folder that it fails to list, and so would lose its posts.
    """
    root = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
    tables: dict[str, Source] = {}
    matched: set[str] = set()
    folders = _Folders(root)
    # The search goes down a level at a time. Each entry is a folder, with the parts of the pattern left to match in it.
    level = {("", tuple(pattern.removeprefix(root).strip("/").split("/")))}
    while places := sorted(level):
        level = set()
        for (prefix, parts), (below, files, _, _) in zip(places, folders.contents([prefix for prefix, _ in places])):
            if parts[0] == "**":
                level |= {(inner, parts) for inner in folders.to_enter(prefix, below)}
                level.add((prefix, parts[1:] or ("*",)))
            elif parts[1:]:
                level |= {(f"{prefix}{name}/", parts[1:]) for name in fnmatch.filter(below, parts[0])}
            else:
                matched |= {f"{prefix}{name}/" for name in fnmatch.filter(below, parts[0])}
                for name in fnmatch.filter(files, parts[0]):
                    if (kind := format_of(prefix + name)) or name.endswith(".txt"):
                        tables[prefix + name] = _file(root, prefix + name, kind or "delimited", files[name])
    if not tables:
        return _in_folders(root, sorted(matched))
    # A matched 00000.parquet may only be img2dataset's index of the folder 00000/, which then has the posts.
    indexed = _in_folders(root, sorted(folder for folder in matched if f"{folder[:-1]}.parquet" in tables))
    return _without_indexes([*tables.values(), *(source for source in indexed if source.format == "samples")])


def _in_folders(root: str, level: list[str]) -> list[Source]:
    sources: dict[str, Source] = {}
    bare_images: list[Source] = []
    folders = _Folders(root)
    while prefixes := level:
        level = []
        for prefix, (below, files, sidecars, images) in zip(prefixes, folders.contents(prefixes)):
            if _is_crawl(f"{root}/{prefix}", below):
                sources[prefix] = Source(root, prefix, "fakenewsnet-crawl", len(below) * _SMALL_FILE_BYTES)
                continue
            level += folders.to_enter(prefix, below)
            if sidecars:
                sources[prefix] = Source(root, prefix, "samples", sidecars * _SMALL_FILE_BYTES)
            elif images:
                bare_images.append(Source(root, prefix, "samples", images * _SMALL_FILE_BYTES))
            for name, entry in files.items():
                if kind := format_of(prefix + name):
                    sources[prefix + name] = _file(root, prefix + name, kind, entry)

    if known := [source for source in sources.values() if source.format in ("mediaeval", "weibo")]:
        # MediaEval ships its test posts twice, with and without labels.
        return [source for source in known if source.name.replace(".txt", "_groundtruth.txt") not in sources]
    crawls = [source for source in sources.values() if source.format == "fakenewsnet-crawl"]
    if all(source.format == "samples" for source in sources.values()):  # no table names these images
        return [*sources.values(), *bare_images]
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

    def contents(self, prefixes: list[str]) -> Iterator[tuple[list[str], dict[str, Any], int, int]]:
        """For each folder: its subfolders, the files that may be tables, and its numbers of sidecars and images."""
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
            # A .txt or .json file with the stem of an image is that image's sidecar, and not a table.
            stems = {name: hash(name.rpartition(".")[0]) for name in files if name.lower().endswith((".txt", ".json"))}
            shared = set(stems.values()).intersection(image_stems)
            others = [name for name in files if stems.get(name) not in shared]
            tables = {name: files[name] for name in others if not _BOOKKEEPING.search(name)}
            yield sorted(set(below) - {WORK}), tables, len(files) - len(others), len(image_stems)
