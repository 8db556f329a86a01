"""Embed posts that a program holds in memory, as `embed` would."""

import os
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from PIL import Image

from vaeclip import storage
from vaeclip.corpus.images import fetch
from vaeclip.corpus.posts import clean_text
from vaeclip.encoder.backbone import Backbone
from vaeclip.encoder.checkpoint import find_checkpoint
from vaeclip.encoder.posts import Content, PostEncoder, decode_all
from vaeclip.errors import VaeclipError

_POSTS_AT_ONCE = 512


class LooseEncoder:
    def __init__(self, encoder: dict[str, Any]) -> None:
        checkpoint = find_checkpoint(encoder["name"], encoder["weights"])
        device = "cuda" if torch.cuda.is_available() else "cpu"
        precision = "fp32" if encoder["precision"] == "fp32" else "auto"  # the one that every machine can run
        self.encode = PostEncoder(Backbone(checkpoint, precision, device, torch.get_num_threads()))

    def __call__(self, texts: Sequence[str | None] | None, images: Sequence[Any] | None) -> list[pa.Table]:
        """Tables like a store's parts."""
        if any(isinstance(given, str | bytes | os.PathLike | Image.Image) for given in (texts, images)):
            raise VaeclipError("Give a list of texts and a list of images, with one entry a post.")
        texts, images = ([] if given is None else list(given) for given in (texts, images))
        if texts and images and len(texts) != len(images):
            raise VaeclipError(f"Got {len(texts)} texts but {len(images)} images. Give None for what a post lacks.")
        posts = list(zip(texts or [None] * len(images), images or [None] * len(texts)))
        return [self._table(posts[at : at + _POSTS_AT_ONCE]) for at in range(0, len(posts) or 1, _POSTS_AT_ONCE)]

    def _table(self, posts: list[tuple[Any, Any]]) -> pa.Table:
        texts = [None if _is_blank(text) else clean_text(str(text)) for text, _ in posts]
        cells = (cell if isinstance(cell, list | tuple | np.ndarray) else [cell] for _, cell in posts)
        images = [[image for image in cell if not _is_blank(image)] for cell in cells]
        sources = (((post, at), _content(image)) for post, some in enumerate(images) for at, image in enumerate(some))
        decoded = decode_all(self.encode.backbone.preprocessor, sources, self.encode.backbone.threads)
        contents = [
            Content.of(text, [decoded[post, at] for at in range(len(images[post]))]) for post, text in enumerate(texts)
        ]
        return pa.table(self.encode(contents) | {"text": pa.array(texts, pa.string())})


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
