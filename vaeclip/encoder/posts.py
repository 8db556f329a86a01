"""Posts to embeddings, in two steps so that decoding can run on other machines than the encoder."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from PIL import Image

from vaeclip.encoder.backbone import Backbone
from vaeclip.encoder.decode import UnusableImage
from vaeclip.encoder.pixels import Inputs, Picture, Preprocessor
from vaeclip.store.parts import embedding_column
from vaeclip.threads import compute

MAX_TEXT_CHARACTERS = 200_000
MAX_IMAGES_A_POST = 100
_REMEMBERED = 50_000  # embeddings that one encoder keeps, to encode repeats once

Decoded = Picture | str  # a picture, or the status that says why there is none


def decode_all(
    preprocessor: Preprocessor, contents: Iterable[tuple[Hashable, bytes | Image.Image | None]], threads: int
) -> dict[Hashable, Decoded]:
    def one(item: tuple[Hashable, bytes | Image.Image | None]) -> tuple[Hashable, Decoded]:
        try:
            return item[0], "image_missing" if item[1] is None else preprocessor(item[1])
        except UnusableImage as error:
            return item[0], str(error)

    return dict(compute(one, contents, threads))


@dataclass(frozen=True)
class Content:
    """What can be used of one post."""

    text: str | None
    pictures: list[Picture]
    status: str

    @classmethod
    def of(cls, text: str | None, images: list[Decoded]) -> "Content":
        faults = {image for image in images if isinstance(image, str)} if images else {"no_image"}
        if len(images) > MAX_IMAGES_A_POST:
            faults.add("too_many_images")
        if not text or len(text) > MAX_TEXT_CHARACTERS:
            faults.add("text_too_long" if text else "no_text")
            text = None
        pictures = {image.hash: image for image in images[:MAX_IMAGES_A_POST] if isinstance(image, Picture)}
        return cls(text, list(pictures.values()), ",".join(sorted(faults)) or "ok")


class PostEncoder:
    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self.known: OrderedDict[str, np.ndarray] = OrderedDict()

    def remember(self, part: pa.Table) -> None:
        """Learn the embeddings in a part of a store, to reuse them."""
        for hashes, vector in zip(part["image_hashes"].to_pylist(), part["image_embedding"]):
            if hashes:
                self.known["image " + " ".join(hashes)] = vector.values.to_numpy().copy()
        for text_hash, vector in zip(part["text_hash"].to_pylist(), part["text_embedding"]):
            if text_hash:
                self.known[f"text {text_hash}"] = vector.values.to_numpy().copy()

    def __call__(self, posts: list[Content]) -> dict[str, pa.Array]:
        """The store's columns of status, embeddings and hashes."""
        text_hashes = [post.text and hashlib.sha256(post.text.encode()).hexdigest()[:32] for post in posts]
        text_keys = [text_hash and f"text {text_hash}" for text_hash in text_hashes]
        texts = {key: post.text or "" for key, post in zip(text_keys, posts) if key and key not in self.known}
        self._encode(dict(zip(texts, self.backbone.windower(list(texts.values())))))

        image_keys = ["image " + " ".join(p.hash for p in post.pictures) if post.pictures else None for post in posts]
        new = {key: post.pictures for key, post in zip(image_keys, posts) if key and key not in self.known}
        singles = {f"image {picture.hash}": picture for pictures in new.values() for picture in pictures}
        self._encode({key: [(picture.inputs, 1)] for key, picture in singles.items() if key not in self.known})
        for key, pictures in new.items():
            if len(pictures) > 1:
                self.known[key] = pool(np.array([self.known[f"image {p.hash}"] for p in pictures]), [1] * len(pictures))

        columns = {
            "status": pa.array([post.status for post in posts], pa.string()),
            "image_embedding": self._column(image_keys),
            "text_embedding": self._column(text_keys),
            "image_hashes": pa.array([[p.hash for p in post.pictures] for post in posts], pa.list_(pa.string())),
            "image_phashes": pa.array([[p.phash for p in post.pictures] for post in posts], pa.list_(pa.int64())),
            "text_hash": pa.array(text_hashes, pa.string()),
        }
        while len(self.known) > _REMEMBERED:
            self.known.popitem(last=False)
        return columns

    def _column(self, keys: list[str | None]) -> pa.Array:
        for key in filter(None, keys):
            self.known.move_to_end(key)
        return embedding_column([self.known[key] if key else None for key in keys], self.backbone.checkpoint.width)

    def _encode(self, wanted: dict[str, list[tuple[Inputs, int]]]) -> None:
        vectors = self.backbone([inputs for pieces in wanted.values() for inputs, _ in pieces])
        start = 0
        for key, pieces in wanted.items():
            self.known[key] = pool(vectors[start : start + len(pieces)], [weight for _, weight in pieces])
            start += len(pieces)


def pool(vectors: np.ndarray, weights: list[int]) -> np.ndarray:
    """The direction of the weighted mean of [K, width] vectors, as float16."""
    total = np.asarray(weights, dtype=np.float32) @ vectors.astype(np.float32)
    return (total / np.linalg.norm(total)).astype(np.float16)
