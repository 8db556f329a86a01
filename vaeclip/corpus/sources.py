"""Recognise a corpus, and list the sources that workers will read."""

import glob
import posixpath
import re
from array import array
from collections.abc import Iterable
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
    sources = _in_folder(corpus) if entry else _matching(corpus)
    if not sources:
        raise VaeclipError(f"Found no posts in {corpus}. A corpus is made of {_FORMS}.")
    return sorted(sources, key=lambda source: source.name)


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


@storage.retried
def _matching(pattern: str) -> list[Source]:
    root = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
    fs, base = storage.filesystem(root)
    matches = fs.glob(base + pattern.removeprefix(root), detail=True)
    names = {path.removeprefix(base).lstrip("/"): entry for path, entry in matches.items()}
    return [
        _file(root, name, _format(name) or "delimited", entry)
        for name, entry in names.items()
        if entry["type"] != "directory" and (_format(name) or name.endswith(".txt")) and not _BOOKKEEPING.search(name)
    ]


def _in_folder(root: str) -> list[Source]:
    tables: dict[str, Source] = {}
    folders: dict[str, Source] = {}
    level = [""]
    while prefixes := level:
        level, urls = [], [f"{root}/{prefix}".rstrip("/") for prefix in prefixes]
        for prefix, entries in zip(prefixes, storage.each(storage.scan, urls)):
            below, files, sidecars = _sort_entries(entries)
            if "_manifest.json" in files:  # one of our own outputs
                continue
            if _is_crawl(f"{root}/{prefix}", below):
                folders[prefix] = Source(root, prefix, "fakenewsnet-crawl", len(below) * 2**12)
                continue
            level += [f"{prefix}{name}/" for name in below if name not in _NOT_DATA]
            if sidecars:
                folders[prefix] = Source(root, prefix, "samples", sidecars * 2**12)
            for name, entry in files.items():
                if (kind := _format(prefix + name)) and not _BOOKKEEPING.search(name):
                    tables[prefix + name] = _file(root, prefix + name, kind, entry)

    if known := [source for source in tables.values() if source.format in ("mediaeval", "weibo")]:
        # MediaEval ships its test posts twice, with and without labels.
        return [source for source in known if source.name.replace(".txt", "_groundtruth.txt") not in tables]
    if crawls := [source for source in folders.values() if source.format == "fakenewsnet-crawl"]:
        return crawls

    def is_index(source: Source) -> bool:
        """img2dataset writes 00000.parquet to describe 00000.tar or 00000/."""
        stem = source.name.removesuffix(".parquet")
        return source.format == "parquet" and (f"{stem}.tar" in tables or f"{stem}/" in folders)

    return [source for source in tables.values() if not is_index(source)] + list(folders.values())


def _is_crawl(folder: str, below: list[str]) -> bool:
    return folder.endswith(("/fake/", "/real/")) and any(
        storage.info(f"{folder}{name}/{published.FAKENEWSNET_ARTICLE}") for name in below[:50]
    )


def _sort_entries(entries: Iterable[tuple[str, dict[str, Any]]]) -> tuple[list[str], dict[str, Any], int]:
    """A folder's subfolders; its files but for images and their sidecars, of the same stem; and how many sidecars."""
    below, files, image_stems = [], {}, array("q")  # eight bytes an image, since there may be millions
    for name, entry in entries:
        if entry["type"] == "directory":
            below.append(name)
        elif is_image_name(name):
            image_stems.append(hash(name.rpartition(".")[0]))
        else:
            files[name] = entry
    texts = {name: hash(name.rpartition(".")[0]) for name in files if name.lower().endswith((".txt", ".json"))}
    shared = set(texts.values()).intersection(image_stems)
    others = {name: entry for name, entry in files.items() if texts.get(name) not in shared}
    return sorted(below), others, len(files) - len(others)
