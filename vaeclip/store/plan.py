"""Cut sources into shards, without regard to the number of workers.

A shard is named by its source, its first row and a fingerprint of its posts and their images' stamps. So a part that
exists is up to date, and any change to a file renames just the shards that it touches.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from vaeclip import storage
from vaeclip.corpus.finder import ImageFinder
from vaeclip.corpus.images import is_inside
from vaeclip.corpus.labels import MAX_CLASSES
from vaeclip.corpus.posts import POST, read_posts
from vaeclip.corpus.rows import Source
from vaeclip.errors import VaeclipError
from vaeclip.settings import EmbedSettings

STAGED = "_posts"
# Work is counted in images. A window of text costs about a third of one, and holds about this many bytes.
_WINDOW_WORK, _WINDOW_BYTES = 1 / 3, 220


@dataclass(frozen=True)
class Shard:
    name: str
    rows: int
    work: float
    carried: list[str]
    named_images: int
    missing_images: int
    missing_examples: list[str]
    labels: list[str]
    marks: list[int]  # of a few of its posts, from the first to the last
    self_contained: bool  # it names no image file
    containers: dict[str, str]  # the stamp of the tar or Parquet file that its images lie in

    def part_name(self, carried: list[str], suffix: str) -> str:
        """All parts share one set of columns, so a new column renames them too."""
        return f"part-{self.name}{storage.digest(carried)[:4]}{suffix}"


@dataclass(frozen=True)
class Task:
    """What a worker needs to turn one staged shard into one part."""

    root: str
    store: str
    shard: Shard
    part: str
    carried: list[str]
    retired: list[str] = field(default_factory=list)  # outdated parts whose embeddings may be reused


class Stager:
    """Streams sources into shards of posts under the store, so that no worker has to seek in a CSV."""

    def __init__(self, root: str, settings: EmbedSettings, store: str) -> None:
        self.settings, self.store, self.finder = settings, store, ImageFinder(root)

    def __call__(self, source: Source) -> tuple[str, list[Shard]]:
        stamp = storage.current_stamp(source.url) if source.format in ("tar", "parquet") else None
        carried, posts = read_posts(source, self.settings, self.finder)
        schema = pa.schema([*POST, *((name, pa.string()) for name in carried)])
        stem = f"{re.sub(r'[^A-Za-z0-9]+', '_', source.name)[-48:]}_{storage.digest(source.name)[:8]}"
        shards, start = [], 0
        for chunk, work in _chunks(posts, self.settings.shard_size):
            content = _serialise(chunk, schema, source)
            name = f"{stem}-{start:010d}-{hashlib.sha256(content).hexdigest()[:16]}"
            storage.write(f"{self.store}/{STAGED}/{name}.arrow", content)
            found, missing = ([image for post in chunk for image in post[key]] for key in ("images", "missing_images"))
            shards.append(
                Shard(
                    name,
                    len(chunk),
                    work,
                    carried,
                    named_images=len(found) + len(missing),
                    missing_images=len(missing),
                    missing_examples=missing[:2],
                    labels=sorted({post["label"] for post in chunk if post["label"]})[: MAX_CLASSES + 1],
                    marks=[mark(post) for post in (*chunk[:: 1 + len(chunk) // 7], chunk[-1])],
                    self_contained=not missing and all(map(is_inside, found)),
                    containers={source.name: stamp} if stamp and any(map(is_inside, found)) else {},
                )
            )
            start += len(chunk)
        return source.name, shards


def staged_shards(store: str) -> set[str]:
    return {name.removesuffix(".arrow") for name in storage.listing(f"{store}/{STAGED}")}


def read_staged(task: Task) -> pa.Table:
    return pa.ipc.open_stream(storage.read(f"{task.store}/{STAGED}/{task.shard.name}.arrow")).read_all()


def _serialise(posts: list[dict[str, Any]], schema: pa.Schema, source: Source) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        try:
            writer.write_table(pa.Table.from_pylist(posts, schema))
        except UnicodeEncodeError as error:
            raise VaeclipError(f"{source.url!r}: the name {error.object!r} is not UTF-8. Rename that file.") from None
    return memoryview(sink.getvalue())


def _chunks(posts: Iterable[dict[str, Any]], size: int) -> Iterator[tuple[list[dict[str, Any]], float]]:
    chunk, work = [], 0.0
    for post in posts:
        chunk.append(post)
        work += len(post["images"]) + len(post["missing_images"])
        work += _WINDOW_WORK * (1 + len((post["text"] or "").encode()) // _WINDOW_BYTES)
        if work >= size:
            yield chunk, work
            chunk, work = [], 0.0
    if chunk:
        yield chunk, work


def check_images_found(shards: list[Shard], root: str) -> None:
    named, missing = sum(shard.named_images for shard in shards), sum(shard.missing_images for shard in shards)
    if 2 * missing > named:
        examples = [name for shard in shards for name in shard.missing_examples][:3]
        raise VaeclipError(
            f"{missing:,} of the {named:,} images that the corpus names were not found, such as {examples}. "
            f"I looked for each path beside its table and under {root}, then for its file name in every folder "
            "below. Web addresses are never fetched. Put the images there, name the right --image-column, or pass "
            "--allow-missing-images to go on without them."
        )


def mark(post: dict[str, Any]) -> int:
    """Recognises a post wherever its row has moved."""
    content = "\0".join([post["text"] or "", *(image for image in post["images"] if not is_inside(image))])
    return int.from_bytes(hashlib.blake2b(content.encode(), digest_size=6).digest())
