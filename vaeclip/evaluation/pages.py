"""Self-contained HTML pages, in which users' text stays text."""

import base64
import contextlib
import io
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa

from vaeclip import storage
from vaeclip.corpus.images import fetch, image_url
from vaeclip.errors import VaeclipError
from vaeclip.features.decode import UnusableImage, decode
from vaeclip.store.columns import content_hash
from vaeclip.store.reader import Store

_THUMBNAIL_PIXELS = 180
_SHOWN_COLUMNS = ["id", "text", "images", "image_hashes"]
_NO_VALUE = "–"


def render(package: str, template: str, **values: Any) -> bytes:
    """Fill in one of a package's templates, which may extend this package's page.html."""
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader(__package__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(figure=_figure, percent=_percent, count="{:,}".format)
    return templates.get_template(template).render(**values).encode()


def _figure(value: float | None) -> str:
    return _NO_VALUE if value is None else f"{value:.3f}"


def _percent(value: float | None) -> str:
    if value is None:
        return _NO_VALUE
    return f"{value:.0%}" if value >= 0.095 else f"{value:.1%}"


def example_posts(store: Store, rows: np.ndarray) -> list[dict[str, Any]]:
    """The id, text and thumbnail of some rows."""
    return with_thumbnails(store, store.rows_at(rows, _SHOWN_COLUMNS)) if len(rows) else []


def with_thumbnails(store: Store, table: pa.Table, is_trusted: bool = False) -> list[dict[str, Any]]:
    """The corpus may have moved, or be out of reach. An image `is_trusted` if the user has just named it."""
    posts = table.select(_SHOWN_COLUMNS).to_pylist()
    first_images = [post["images"][0] if post["images"] else None for post in posts]
    hashes = {
        image: post["image_hashes"]
        for post, image in zip(posts, first_images)
        if image and (is_trusted or _may_show(store, image))
    }
    thumbnails = {}
    with contextlib.suppress(VaeclipError, OSError, KeyError, IndexError):
        for reference, content in fetch(store.manifest.root, hashes):
            if content and content_hash(content) in hashes[reference]:  # else another picture has taken its place
                thumbnails[reference] = _thumbnail(content)
    return [post | {"thumbnail": thumbnails.get(image or "")} for post, image in zip(posts, first_images)]


def _thumbnail(content: bytes) -> str | None:
    """A data URI."""
    try:
        image = decode(content, _THUMBNAIL_PIXELS)
    except UnusableImage:
        return None
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=75, exif=b"")
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


def _may_show(store: Store, reference: str) -> bool:
    """Before 0.3.0, a table could name any picture on the machine, and the store would take it."""
    root = store.manifest.root
    return store.manifest.image_roots is not None or storage.is_within(image_url(root, reference), root)
