"""Self-contained HTML pages, in which users' text stays text."""

import base64
import contextlib
import io
from typing import Any

import jinja2
import numpy as np

from vaeclip import storage
from vaeclip.corpus.images import fetch, image_url
from vaeclip.errors import VaeclipError
from vaeclip.features.decode import UnusableImage, decode
from vaeclip.store.parts import Store, image_hash

_THUMBNAIL = 180
_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("vaeclip.evaluation"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["figure"] = lambda value: "–" if value is None else f"{value:.3f}"
_templates.filters["percent"] = lambda value: (
    "–" if value is None else f"{value:.0%}" if value >= 0.095 else f"{value:.1%}"
)
_templates.filters["count"] = "{:,}".format


def render(template: str, **values: Any) -> bytes:
    return _templates.get_template(template).render(**values).encode()


def one_a_group(order: np.ndarray, groups: np.ndarray, n: int) -> np.ndarray:
    """The first n positions in `order` that belong to different groups."""
    return order[np.sort(np.unique(groups[order], return_index=True)[1])[:n]]


def example_posts(store: Store, rows: np.ndarray) -> list[dict[str, Any]]:
    """The id, text and thumbnail of some rows. The corpus may have moved since it was embedded, or be out of reach."""
    if not len(rows):
        return []
    posts = store.rows_at(rows, ["id", "text", "images", "image_hashes"]).to_pylist()
    embedded = {name: post["image_hashes"] for post in posts for name in post["images"][:1] if _may_show(store, name)}
    thumbnails = {}
    with contextlib.suppress(VaeclipError, OSError, KeyError, IndexError):
        for reference, content in fetch(store.manifest["root"], embedded):
            if image_hash(content or b"") not in embedded[reference]:  # another picture has taken its place
                continue
            with contextlib.suppress(UnusableImage):
                image = decode(content or b"", _THUMBNAIL)
                image.thumbnail((_THUMBNAIL, _THUMBNAIL))
                image.save(jpeg := io.BytesIO(), "JPEG", quality=75, exif=b"")
                thumbnails[reference] = "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
    return [post | {"thumbnail": thumbnails.get(next(iter(post["images"]), ""))} for post in posts]


def _may_show(store: Store, reference: str) -> bool:
    """Before 0.3.0, a table could name any picture on the machine, and the store would take it."""
    root = store.manifest["root"]
    return "image_roots" in store.manifest or storage.is_within(image_url(root, reference), root)
