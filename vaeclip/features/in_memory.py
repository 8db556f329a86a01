"""Embed posts that a program holds in memory, as `embed` would."""

import numbers
import os
import posixpath
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from PIL import Image

from vaeclip import storage
from vaeclip.corpus.columns import assign_roles
from vaeclip.corpus.images import fetch
from vaeclip.corpus.posts import clean_text
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import VaeclipError
from vaeclip.features.backbone import Backbone
from vaeclip.features.checkpoint import find_checkpoint
from vaeclip.features.post_encoder import DecodedPost, PostEncoder, decode_all

_POSTS_AT_ONCE = 512
_HOW_TO_GIVE = "Give a DataFrame of posts, or a list of texts and a list of images with one entry a post."


class InMemoryEncoder:
    def __init__(self, name: str, weights: str | None, trained_in: str) -> None:
        """`trained_in` is the precision of the model's store. Only fp32 is kept, as only that runs on every machine."""
        checkpoint = find_checkpoint(name, weights)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        precision = "fp32" if trained_in == "fp32" else "auto"
        self.encode = PostEncoder(Backbone(checkpoint, precision, device, torch.get_num_threads()))

    def __call__(self, posts: list[tuple[Any, Any]]) -> list[pa.Table]:
        """Tables like a store's parts, from what `as_posts` gives."""
        return [self._table(posts[at : at + _POSTS_AT_ONCE]) for at in range(0, len(posts) or 1, _POSTS_AT_ONCE)]

    def _table(self, posts: list[tuple[Any, Any]]) -> pa.Table:
        texts = [None if _is_blank(text) else clean_text(str(text)) for text, _ in posts]
        cells = (cell if isinstance(cell, list | tuple | np.ndarray) else [cell] for _, cell in posts)
        images = [[image for image in cell if not _is_blank(image)] for cell in cells]
        by_place = {(post, at): image for post, some in enumerate(images) for at, image in enumerate(some)}
        sources = ((place, _content(image)) for place, image in by_place.items())
        decoded = decode_all(self.encode.backbone.preprocessor, sources, self.encode.backbone.threads)
        contents = [
            DecodedPost.of(text, [decoded[post, at] for at in range(len(images[post]))])
            for post, text in enumerate(texts)
        ]
        missing = [
            [os.fspath(image) for at, image in enumerate(some) if decoded[post, at] == "image_missing"]
            for post, some in enumerate(images)
        ]
        given = {"text": pa.array(texts, pa.string()), "missing_images": pa.array(missing, pa.list_(pa.string()))}
        return pa.table(self.encode(contents) | given)


def as_posts(texts: Any, images: Any) -> list[tuple[Any, Any]]:
    """Each post's text and images, from two lists or from one table. Anything else would be scored as nonsense."""
    if isinstance(texts, pd.DataFrame | pa.Table):
        if images is not None:
            raise VaeclipError("Give either a table of posts, or a list of texts and a list of images.")
        texts, images = _columns(texts)
    texts, images = _as_list(texts, "texts"), _as_list(images, "images")
    if texts and images and len(texts) != len(images):
        raise VaeclipError(f"Got {len(texts)} texts but {len(images)} images. Give None for what a post lacks.")
    for text in texts:
        if not isinstance(text, str | numbers.Number) and not _is_blank(text):
            raise VaeclipError(f"A text must be a string or None, not {type(text).__name__}. {_HOW_TO_GIVE}")
    return list(zip(texts or [None] * len(images), images or [None] * len(texts)))


def _columns(table: pd.DataFrame | pa.Table) -> tuple[Any, Any]:
    """A table's texts and images, found by the same names as in a corpus."""
    names = table.column_names if isinstance(table, pa.Table) else list(map(str, table.columns))
    roles = assign_roles(names, CorpusSettings(), "The table")
    if "text" not in roles and "image" not in roles:
        raise VaeclipError(f"The table needs a column called text or image, but has {names[:30]}.")
    return table[roles["text"]] if "text" in roles else None, table[roles["image"]] if "image" in roles else None


def _as_list(given: Any, what: str) -> list[Any]:
    if given is None:
        return []
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return given.to_pylist()
    is_one_thing = isinstance(given, str | bytes | os.PathLike | Image.Image) or not isinstance(given, Iterable)
    if is_one_thing or isinstance(given, Mapping | Set | pd.DataFrame | pa.Table):  # these give keys, or in no order
        raise VaeclipError(f"The {what} cannot be a {type(given).__name__}. {_HOW_TO_GIVE}")
    return list(given)


def _content(image: Any) -> bytes | Image.Image | None:
    if isinstance(image, bytes | Image.Image):
        return image
    if not isinstance(image, str | os.PathLike):
        raise VaeclipError(f"An image must be a path, bytes or a PIL image, not {type(image).__name__}.")
    if os.fspath(image).startswith(("http://", "https://")):
        return None
    folder, name = posixpath.split(storage.absolute(image))
    return dict(fetch(folder, [name]))[name]


def _is_blank(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and (pd.isna(value) or value == "")
