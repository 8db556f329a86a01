"""Find the images that a corpus names, and fetch their bytes. Web addresses are never fetched.

A reference is a path relative to the corpus's root, an absolute path, `x.tar::bytes:OFFSET:SIZE`, or
`x.parquet::row:ROW:POSITION:COLUMN`.
"""

import functools
import json
import os
import posixpath
import re
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from vaeclip import storage
from vaeclip.corpus.parquet import embedded_images
from vaeclip.corpus.rows import Located, cell_text
from vaeclip.errors import redact

MAX_IMAGE_BYTES = 100 * 2**20
_EXTENSION = r"\.(?:jpe?g|jfif|png|gif|webp|avif|heic|heif|bmp|tiff?)"
_IMAGE_NAME = re.compile(_EXTENSION + "$", re.IGNORECASE)
_BETWEEN_NAMES = re.compile(rf"({_EXTENSION})\s*[,;\n]\s*|\s*\|\s*", re.IGNORECASE)
_NO_IMAGE = {"", "null", "none", "nan", "na", "n/a", "-"}
_INSIDE = re.compile(r"(.*)::(bytes|row):(\d+):(\d+)(?::(.*))?")
_PARALLEL_READS = 16


def is_image_name(name: str) -> bool:
    return _IMAGE_NAME.search(name) is not None


def image_names(cell: Any) -> list[str | Located]:
    """The images in one cell: a list, a list written as text, or names joined by `|`, `,` or `;`."""
    if isinstance(cell, list):
        return [name for item in cell for name in image_names(item)]
    if isinstance(cell, Located):
        return [cell]
    if isinstance(cell, dict):
        return image_names(cell.get("path") or cell.get("url"))
    text = (cell_text(cell) or "").strip()
    if re.fullmatch(r"""\[\s*(["'].*["'])?\s*\]""", text, re.DOTALL):
        try:
            return image_names(json.loads(text))
        except json.JSONDecodeError:
            return image_names(re.findall("'([^']*)'", text))
    return [name for name in _BETWEEN_NAMES.sub(r"\1|", text).split("|") if name.lower() not in _NO_IMAGE]


class ImageFinder:
    """Finds a name as a path beside its table or under the root, and else by its file name alone."""

    def __init__(self, root: str, folder: str) -> None:
        self.root = root
        self.folders = list(dict.fromkeys([folder, ""]))
        self.find = functools.lru_cache(2**14)(self._find)
        self._stamps = functools.lru_cache(2**10)(self._list_stamps)

    def _find(self, name: str) -> Located | None:
        name = name.replace("\\", "/").removeprefix("file://").removeprefix(redact(self.root) + "/")
        if "://" in name:
            return self._by_name(unquote(re.split("[?#]", name)[0]), exact_folders=False)
        for folder in self.folders:
            reference = posixpath.normpath(posixpath.join(folder, name))
            if stamp := self._stamp(reference):
                return Located(reference, stamp)
        # A path from another machine says little about folders here. A relative one must match in all of them, or
        # a missing fake/1.jpg would be taken for real/1.jpg.
        return self._by_name(posixpath.normpath(name), exact_folders=not re.match("/|[A-Za-z]:/", name))

    def _stamp(self, reference: str) -> str | None:
        if storage.is_local(self.root):
            return _local_stamp(image_url(self.root, reference))
        if reference.startswith("/"):
            return None
        folder, name = posixpath.split(image_url(self.root, reference))
        return self._stamps(folder).get(name)

    @staticmethod
    def _list_stamps(folder: str) -> dict[str, str]:
        return {
            name: storage.stamp(entry) for name, entry in storage.listing(folder).items() if entry["type"] == "file"
        }

    def _by_name(self, name: str, exact_folders: bool) -> Located | None:
        *folders, file = _comparable(name).split("/")
        depths = {}
        for path in self._paths_by_name.get(file, ()):
            pairs = zip(reversed(folders), reversed(_comparable(path).split("/")[:-1]))
            depths[path] = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        needed = max([*depths.values(), len(folders) if exact_folders else 0])
        found = [Located(path, self._stamp(path) or "") for path, depth in depths.items() if depth == needed]
        # Copies of one image in several folders are common. Different files with one name are not guessed between.
        if len(found) > 1 and len({content for _, content in fetch(self.root, [f.reference for f in found[:8]])}) > 1:
            return None
        return found[0] if found else None

    @functools.cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for prefix, files in storage.walk(self.root):
            for name in filter(is_image_name, files):
                for key in (name, posixpath.splitext(name)[0]):
                    paths[_comparable(key)].append(prefix + name)
        return paths


def _comparable(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


@storage.retried
def _local_stamp(path: str) -> str | None:
    if "\0" in path or len(path) > 4000 or any(len(part.encode()) > 255 for part in path.split("/")):
        return None
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return f"{found.st_size}-{found.st_mtime}" if stat.S_ISREG(found.st_mode) else None


def image_url(root: str, reference: str) -> str:
    if reference.startswith("/"):
        return reference
    while reference.startswith("../"):
        root, reference = posixpath.dirname(root), reference[3:]
    return f"{root}/{reference}"


def fetch(root: str, references: Iterable[str]) -> Iterator[tuple[str, bytes | None]]:
    """Each distinct reference with its bytes, cut one past the limit, or with None if the file has gone."""
    files: list[str] = []
    inside: dict[tuple[str, str | None], dict[tuple[int, int], str]] = defaultdict(dict)
    for reference in dict.fromkeys(references):
        if place := _INSIDE.fullmatch(reference):
            inside[image_url(root, place[1]), place[5]][int(place[3]), int(place[4])] = reference
        else:
            files.append(reference)
    with ThreadPoolExecutor(1 if storage.is_local(root) else _PARALLEL_READS) as pool:
        for start in range(0, len(files), _PARALLEL_READS):
            some = files[start : start + _PARALLEL_READS]
            yield from zip(some, pool.map(lambda reference: _read_file(image_url(root, reference)), some))
    for (url, column), places in inside.items():
        yield from _read_inside(url, column, places)


def _read_file(url: str) -> bytes | None:
    try:
        too_large = (storage.info(url) or {"size": 0})["size"] > MAX_IMAGE_BYTES
        return storage.read(url, MAX_IMAGE_BYTES + 1 if too_large else None)
    except FileNotFoundError:
        return None


@storage.retried
def _read_inside(url: str, column: str | None, places: dict[tuple[int, int], str]) -> list[tuple[str, bytes | None]]:
    if column is not None:
        rows = dict(embedded_images(url, column, {row for row, _ in places}))
        return [(reference, rows[row][position]) for (row, position), reference in places.items()]
    found: list[tuple[str, bytes | None]] = []
    with storage.stream(url, compression="infer") as file:
        for (offset, size), reference in sorted(places.items()):
            file.seek(offset)
            found.append((reference, file.read(min(size, MAX_IMAGE_BYTES + 1))))
    return found
