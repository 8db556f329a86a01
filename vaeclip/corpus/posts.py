"""Rows of any source, as posts."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from vaeclip.corpus.columns import assign_roles, plain
from vaeclip.corpus.finder import ImageFinder, TableImages
from vaeclip.corpus.formats import FORMATS
from vaeclip.corpus.images import image_names
from vaeclip.corpus.labels import class_name
from vaeclip.corpus.rows import FoundImage, Rows, Source, cell_text, refuse_many_columns, too_deep
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import VaeclipError, redact

POST = pa.schema(
    {
        "key": pa.string(),  # unique: the source's name and the row's number in it
        "id": pa.string(),
        "text": pa.string(),
        "label": pa.string(),
        "split": pa.string(),
        "group": pa.string(),
        "images": pa.list_(pa.string()),  # references to the images that were found
        "image_stamps": pa.list_(pa.string()),
        "missing_images": pa.list_(pa.string()),
    }
)
STORED_FIELDS = ["id", "text", "label", "split", "group", "key", "images", "missing_images"]  # in a store's order
# A carried column with one of these names gets the prefix `source_`. The list is part of the store's format, and never
# grows: a new feature is a column group, whose columns lie in files of their own.
_PREFIXED_NAMES = {
    *POST.names,
    *("status", "image_embedding", "text_embedding", "image_hashes", "image_phashes", "text_hash"),
    *("post", "excerpt", "side", "image_bits", "min_hashes", "text_bits"),
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ROWS_AT_ONCE = 256
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@contextmanager
def refuse_deep_nesting(source: Source) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise too_deep(source.url) from None


def open_rows(source: Source, settings: CorpusSettings) -> Rows:
    with refuse_deep_nesting(source):
        rows = FORMATS[source.format].read(source, settings)
    refuse_many_columns(len(rows.columns), source.url)
    return rows


def column_roles(rows: Rows, source: Source, settings: CorpusSettings) -> dict[str, str]:
    roles = assign_roles(rows.columns, settings, source.url)
    if rows.in_file and not settings.image_column and roles.get("image") not in rows.in_file:
        roles["image"] = rows.in_file[0]
    return roles


def read_posts(
    source: Source, settings: CorpusSettings, find: TableImages | None = None, rows: Rows | None = None
) -> tuple[list[str], Iterator[dict[str, Any]]]:
    """The names of the carried columns, and the posts: the fields of `POST` and those columns, as text.

    `rows` are the source's own, if they have been opened already.
    """
    rows = rows or open_rows(source, settings)
    roles = column_roles(rows, source, settings)
    if "text" not in roles and "image" not in roles:
        raise VaeclipError(
            f"{source.url} has no text or image column that I recognise among {rows.columns[:30]}. "
            "Name them with --text-column and --image-column."
        )
    carried = {
        column: f"source_{column}" if column.lower() in _PREFIXED_NAMES else column
        for column in rows.columns
        if column not in roles.values() and column not in rows.in_file
    }
    find = find or TableImages(ImageFinder(source.root), source.name)

    def posts() -> Iterator[dict[str, Any]]:
        numbered = enumerate(rows.records, 1)
        with refuse_deep_nesting(source):
            while some := list(itertools.islice(numbered, _ROWS_AT_ONCE)):
                named = [_images_in(row.get(roles.get("image", ""))) for _, row in some]
                for (number, row), images in zip(some, find(named)):
                    yield post(number, row, images)

    def post(number: int, row: dict[str, Any], images: list[FoundImage | str]) -> dict[str, Any]:
        cells = {role: _text(row.get(column)) for role, column in roles.items() if role != "image"}
        key = f"{source.name}:{number}"
        split = cells.get("split")
        if split and plain(split) not in _SPLITS:
            raise VaeclipError(f"{source.url}, row {number}: the split {split!r} is not train, val, test or blank.")
        found = [image for image in images if isinstance(image, FoundImage)]
        return {
            "key": key,
            "id": cells.get("id") or key,
            "text": cells.get("text"),
            "label": class_name(cells.get("label"), roles.get("label", "")),
            "split": split and _SPLITS[plain(split)],
            "group": cells.get("group"),
            "images": [image.reference for image in found],
            "image_stamps": [image.stamp for image in found],
            "missing_images": [redact(image) for image in images if isinstance(image, str)],
        } | {name: _text(row.get(column)) for column, name in carried.items()}

    return list(carried.values()), posts()


def _images_in(cell: Any) -> list[str | FoundImage]:
    return [image if isinstance(image, FoundImage) else _text(image) or "" for image in image_names(cell)]


def _text(cell: Any) -> str | None:
    return clean_text(cell_text(cell))


def clean_text(text: str | None) -> str | None:
    """Strip a text, mend its line ends, and replace the half of an emoji that a cut may leave. Blank becomes None."""
    if not text:
        return None
    return _LONE_SURROGATE.sub("\ufffd", text).replace("\r\n", "\n").strip() or None
