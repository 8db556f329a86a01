"""How many posts and images a rerun would take out of a store. An unmounted folder looks just like a deleted one."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from vaeclip.corpus.images import is_inside
from vaeclip.errors import VaeclipError
from vaeclip.hashing import hash63

SMALL_SHARE = 0.05
COLUMNS = ["id", "text", "images"]
_ID, _CONTENT, _IMAGES = range(3)


@dataclass(frozen=True)
class Removals:
    posts: int = 0
    images: int = 0
    stored_posts: int = 0
    stored_images: int = 0

    @classmethod
    def count(
        cls, leaving: Iterable[pa.Table], arriving: Iterable[pa.Table], kept_posts: int, kept_images: int, moved: bool
    ) -> "Removals":
        """Compare the posts of the outdated parts with those of the new ones.

        An edited post keeps its id, and a post whose row has moved keeps its content. Ids count for nothing if the
        corpus has `moved`, since another corpus may well number its posts alike.
        """
        old = _hashes(leaving)
        if not len(old):
            return cls()
        new = _hashes(arriving)
        ways_to_match = [_CONTENT] if moved else [_CONTENT, _ID]
        posts = min(_shortfall(old[:, by], np.ones(len(old)), new[:, by], np.ones(len(new))) for by in ways_to_match)
        images = min(_shortfall(old[:, by], old[:, _IMAGES], new[:, by], new[:, _IMAGES]) for by in ways_to_match)
        return cls(posts, images, kept_posts + len(old), kept_images + int(old[:, _IMAGES].sum()))

    def with_more_images(self, images: int) -> "Removals":
        return replace(self, images=min(self.images + images, self.stored_images))

    def __str__(self) -> str:
        return f"{self.posts:,} of {self.stored_posts:,} posts and {self.images:,} of {self.stored_images:,} images"

    def refuse_if_large(self, store: str, moved: bool) -> None:
        if self.posts <= SMALL_SHARE * self.stored_posts and self.images <= SMALL_SHARE * self.stored_images:
            return
        other = " If it is another corpus, choose another --out, or pass --overwrite." if moved else ""
        raise VaeclipError(
            f"This run would remove {self} from {store}, because the corpus no longer has them. Nothing was changed. "
            f"Check that all of the corpus is there, and pass --allow-removals if they are meant to go.{other}"
        )


def _hashes(parts: Iterable[pa.Table]) -> np.ndarray:
    """[N, 3]: hashes of each post's id and content, and its number of images."""
    blocks = [np.zeros((0, 3), np.int64)]
    for part in parts:
        hashes = []
        for post_id, text, images in zip(*(part[name].to_pylist() for name in COLUMNS)):
            content = text or _file_names(images) or post_id
            hashes.append((hash63(post_id), hash63(content), len(images)))
        blocks.append(np.array(hashes, np.int64).reshape(-1, 3))
    return np.concatenate(blocks)


def _file_names(images: list[str]) -> str:
    return "\0".join(posixpath.basename(image) for image in images if not is_inside(image))


def _shortfall(old_hashes: np.ndarray, old_amounts: np.ndarray, new_hashes: np.ndarray, new_amounts: np.ndarray) -> int:
    """How much less there is than before, summed over the hashes that have less. Gains elsewhere hide no loss."""
    places = np.unique(np.concatenate([old_hashes, new_hashes]), return_inverse=True)[1]
    return int(np.bincount(places, np.concatenate([old_amounts, -new_amounts])).clip(0).sum())
