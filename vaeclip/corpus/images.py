"""The images that a cell names, and the bytes behind a reference.

A reference is a path relative to the corpus's root, an absolute path or URL, `x.tar::bytes:OFFSET:SIZE`, or
`x.parquet::row:ROW:POSITION:COLUMN`.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from vaeclip import storage
from vaeclip.corpus.parquet import embedded_images
from vaeclip.corpus.rows import FoundImage, cell_text
from vaeclip.errors import VaeclipError

Place = tuple[int, int]  # an offset and a size in a tar, or a row and a position in a Parquet file
MAX_IMAGE_BYTES = 100 * 2**20
_BYTES_AT_ONCE = 2**28
_EXTENSION = r"\.(?:jpe?g|jfif|png|gif|webp|avif|heic|heif|bmp|tiff?)"
_IMAGE_NAME = re.compile(_EXTENSION + "$", re.IGNORECASE)
_BETWEEN_NAMES = re.compile(rf"({_EXTENSION})[^\S\n]*[,;\n]", re.IGNORECASE)
_LONGEST_NAME = 4096  # no file system has longer paths
_NO_IMAGE = {"", "null", "none", "nan", "na", "n/a", "-"}
_INSIDE = re.compile(r"(.*)::(bytes|row):(\d+):(\d+)(?::(.*))?")


def is_image_name(name: str) -> bool:
    return _IMAGE_NAME.search(name) is not None


def image_names(cell: Any) -> list[str | FoundImage]:
    """The images in one cell: a list, a list written as text, or names joined by `|`, `,` or `;`."""
    if isinstance(cell, list):
        return [name for item in cell for name in image_names(item)]
    if isinstance(cell, FoundImage):
        return [cell]
    if isinstance(cell, dict):
        return image_names(cell.get("path") or cell.get("url"))
    text = (cell_text(cell) or "").strip()
    if re.fullmatch(r"""\[\s*(["'].*["'])?\s*\]""", text, re.DOTALL):
        try:
            return image_names(json.loads(text))
        except json.JSONDecodeError:
            return image_names(re.findall("'([^']*)'", text))
    names = (name.strip()[:_LONGEST_NAME] for name in _BETWEEN_NAMES.sub(r"\1|", text).split("|"))
    return [name for name in names if name.lower() not in _NO_IMAGE]


def is_inside(reference: str) -> bool:
    """Whether the image lies in a tar or Parquet file, and not in a file of its own."""
    return "::" in reference and _INSIDE.fullmatch(reference) is not None


def image_url(root: str, reference: str) -> str:
    if reference.startswith("/") or "://" in reference:
        return reference
    while reference.startswith("../"):
        root, reference = posixpath.dirname(root), reference[3:]
    return f"{root}/{reference}"


def fetch(root: str, references: Iterable[str]) -> Iterator[tuple[str, bytes | None]]:
    """Each distinct reference with its bytes, cut one past the limit, or with None if the file has gone."""
    files: list[str] = []
    inside: dict[tuple[str, str | None], dict[Place, str]] = defaultdict(dict)
    for reference in dict.fromkeys(references):
        if place := _INSIDE.fullmatch(reference):
            inside[image_url(root, place[1]), place[5]][int(place[3]), int(place[4])] = reference
        else:
            files.append(reference)
    yield from zip(files, storage.map_urls(_read_file, [image_url(root, reference) for reference in files]))
    for (url, column), places in inside.items():
        while places:
            yield from ((places.pop(at), content) for at, content in _read_inside(url, column, sorted(places)))


def _read_file(url: str) -> bytes | None:
    try:
        too_large = (storage.info(url) or {"size": 0})["size"] > MAX_IMAGE_BYTES
        return storage.read(url, MAX_IMAGE_BYTES + 1 if too_large else None)
    except FileNotFoundError:
        return None


def _read_inside(url: str, column: str | None, places: list[Place]) -> list[tuple[Place, bytes | None]]:
    """The images at the first of `places`, as many as are to be held at once."""
    found, size = [], 0
    for place, content in _in_tar(url, places) if column is None else embedded_images(url, column, places):
        found.append((place, content))
        if (size := size + len(content or b"")) > _BYTES_AT_ONCE:
            break
    if not found:
        raise VaeclipError(f"{url} no longer holds the images that it did. Run the same command again.")
    return found


def _in_tar(url: str, places: list[Place]) -> Iterator[tuple[Place, bytes | None]]:
    with storage.stream(url, unzip=True) as file:
        for offset, size in places:
            file.seek(offset)
            yield (offset, size), file.read(min(size, MAX_IMAGE_BYTES + 1))
