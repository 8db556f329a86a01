"""Posts to embeddings, in two steps so that decoding can run on other machines than the encoder."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from PIL import Image

from vaeclip.features.backbone import Backbone
from vaeclip.features.decode import UnusableImage
from vaeclip.features.pixels import DecodedImage, Inputs, Preprocessor
from vaeclip.store.columns import embedding_column, text_hash
from vaeclip.threads import map_on_cores

MAX_TEXT_CHARACTERS = 200_000
MAX_IMAGES_A_POST = 100
_REMEMBERED = 50_000  # embeddings that one encoder keeps, to encode repeats once

Decoded = DecodedImage | str  # an image, or the status that says why there is none


def decode_all(
    preprocessor: Preprocessor, contents: Iterable[tuple[Hashable, bytes | Image.Image | None]], threads: int
) -> dict[Hashable, Decoded]:
    def one(item: tuple[Hashable, bytes | Image.Image | None]) -> tuple[Hashable, Decoded]:
        try:
            return item[0], "image_missing" if item[1] is None else preprocessor(item[1])
        except UnusableImage as error:
            return item[0], str(error)

    return dict(map_on_cores(one, contents, threads))


@dataclass(frozen=True)
class DecodedPost:
    """What can be used of one post."""

    text: str | None
    images: list[DecodedImage]
    status: str

    @classmethod
    def of(cls, text: str | None, images: list[Decoded]) -> "DecodedPost":
        faults = {image for image in images if isinstance(image, str)} if images else {"no_image"}
        if len(images) > MAX_IMAGES_A_POST:
            faults.add("too_many_images")
        if not text or len(text) > MAX_TEXT_CHARACTERS:
            faults.add("text_too_long" if text else "no_text")
            text = None
        distinct = {image.hash: image for image in images[:MAX_IMAGES_A_POST] if isinstance(image, DecodedImage)}
        return cls(text, list(distinct.values()), ",".join(sorted(faults)) or "ok")


class PostEncoder:
    """Several threads may call it at once."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self.cache: OrderedDict[str, np.ndarray] = OrderedDict()
        self.lock = threading.Lock()

    def remember(self, part: pa.Table) -> None:
        """Learn the embeddings in a part of a store, to reuse them."""
        images = zip(map(_image_cache_key, part["image_hashes"].to_pylist()), part["image_embedding"])
        texts = zip(map(_text_cache_key, part["text_hash"].to_pylist()), part["text_embedding"])
        self._keep(
            {key: vector.values.to_numpy().copy() for key, vector in (*images, *texts) if key and vector.is_valid}
        )

    def __call__(self, posts: list[DecodedPost], embeds_texts: bool = True) -> dict[str, pa.Array]:
        """The store's columns of status, embeddings and hashes."""
        text_hashes = [text_hash(post.text) for post in posts]
        image_hashes = [[image.hash for image in post.images] for post in posts]
        text_keys = [_text_cache_key(hashed if embeds_texts else None) for hashed in text_hashes]
        image_keys = list(map(_image_cache_key, image_hashes))
        vectors = self._recall([*text_keys, *image_keys])

        # Only what the cache lacks is encoded. A post's several images are encoded one by one, and then pooled.
        texts = {key: post.text or "" for key, post in zip(text_keys, posts) if key and key not in vectors}
        vectors |= self._encode(dict(zip(texts, self.backbone.tokenizer(list(texts.values())))))
        new = {key: post.images for key, post in zip(image_keys, posts) if key and key not in vectors}
        singles = {_image_cache_key([image.hash]): image for images in new.values() for image in images}
        vectors |= self._recall(singles)
        vectors |= self._encode({key: [(image.inputs, 1)] for key, image in singles.items() if key not in vectors})
        for key, images in new.items():
            if len(images) > 1:
                vectors[key] = pool(np.array([vectors[_image_cache_key([p.hash])] for p in images]), [1] * len(images))
        self._keep(vectors)

        width = self.backbone.checkpoint.width
        return {
            "status": pa.array([post.status for post in posts], pa.string()),
            "image_embedding": embedding_column(list(map(vectors.get, image_keys)), width),
            "text_embedding": embedding_column(list(map(vectors.get, text_keys)), width),
            "image_hashes": pa.array(image_hashes, pa.list_(pa.string())),
            "image_phashes": pa.array([[p.phash for p in post.images] for post in posts], pa.list_(pa.int64())),
            "text_hash": pa.array(text_hashes, pa.string()),
        }

    def _recall(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        with self.lock:
            return {key: self.cache[key] for key in keys if key in self.cache}

    def _keep(self, vectors: dict[str, np.ndarray]) -> None:
        with self.lock:
            for key, vector in vectors.items():
                self.cache[key] = vector
                self.cache.move_to_end(key)
            while len(self.cache) > _REMEMBERED:
                self.cache.popitem(last=False)

    def _encode(self, wanted: Mapping[str, Sequence[tuple[Inputs, int]]]) -> dict[str, np.ndarray]:
        """Each item is one or more inputs with their weights, such as the windows of a text."""
        vectors = self.backbone([inputs for pieces in wanted.values() for inputs, _ in pieces])
        pooled, start = {}, 0
        for key, pieces in wanted.items():
            pooled[key] = pool(vectors[start : start + len(pieces)], [weight for _, weight in pieces])
            start += len(pieces)
        return pooled


def _image_cache_key(hashes: list[str]) -> str:
    return "image " + " ".join(hashes) if hashes else ""


def _text_cache_key(hashed: str | None) -> str:
    return f"text {hashed}" if hashed else ""


def pool(vectors: np.ndarray, weights: list[int]) -> np.ndarray:
    """The direction of the weighted mean of [K, width] vectors, as float16."""
    total = np.asarray(weights, dtype=np.float32) @ vectors.astype(np.float32)
    return (total / np.linalg.norm(total)).astype(np.float16)
