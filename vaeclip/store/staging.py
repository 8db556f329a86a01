"""Cut sources into shards, without regard to the number of workers.

A shard is named by its source, its first row and a digest of its posts and their images' stamps. So a part that
exists is up to date, and any change to a file renames just the shards that it touches.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from vaeclip import hashing, storage
from vaeclip.corpus.claims import Claim
from vaeclip.corpus.finder import ImageFinder, ImageLog, TableImages
from vaeclip.corpus.images import is_inside
from vaeclip.corpus.label_tables import PossibleLabels
from vaeclip.corpus.labels import MAX_CLASSES
from vaeclip.corpus.posts import POST, column_roles, open_rows, read_posts
from vaeclip.corpus.rows import Source
from vaeclip.errors import DamagedFile, VaeclipError
from vaeclip.manifest import StorePart
from vaeclip.store.resume import WrittenPart
from vaeclip.store.settings import StagingSettings

STAGED = "posts"  # in the job's scratch folder
# Work is counted in images. A window of text costs about a third of one, and holds about this many bytes.
_WINDOW_WORK, _WINDOW_BYTES = 1 / 3, 220
_HASH_DIGITS = 16
_SAMPLED_POSTS = 7


@dataclass(frozen=True)
class Shard:
    name: str
    rows: int
    work: float
    carried: list[str]
    named_images: int
    missing_images: int
    missing_examples: list[str]
    labels: dict[str, int]  # how many of its posts have each
    headers: dict[str, str]  # what its source calls its columns of ids and of labels
    sample_hashes: list[int]  # the `post_hash` of a few of its posts, from the first to the last
    self_contained: bool  # it names no image file
    containers: dict[str, str]  # the stamp of the tar or Parquet file that its images lie in

    def part_name(self, carried: list[str], suffix: str) -> str:
        """All parts share one set of columns, so a new column renames them too."""
        return f"part-{self.name}{hashing.digest(carried)[:4]}{suffix}"


def shard_of(part: str) -> str:
    """The inverse of `Shard.part_name`."""
    source_and_row, _, digest = part.removeprefix("part-").rpartition("-")
    return f"{source_and_row}-{digest[:_HASH_DIGITS]}"


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a worker needs to turn one staged shard into one part."""

    root: str
    staged: str  # the folder of the staged shards
    target: str  # the URL for the part
    draft: str  # the folder for any other file
    shard: Shard
    part: str
    carried: list[str]
    reusable: dict[str, str]  # the URLs and checksums of outdated parts that may hold its embeddings
    writes_cues: bool


@dataclass(frozen=True)
class EncodedShard:
    """What a worker makes of a `Task`."""

    planned_name: str
    part: WrittenPart[StorePart]  # it has another name than planned if images have gone
    images_gone: int


@dataclass(frozen=True)
class Request:
    source: Source
    may_be_labels: bool = False  # if it looks like a table of labels, say so and stage nothing
    rejected: frozenset[Claim] = frozenset()


@dataclass(frozen=True)
class Staged:
    source: str
    shards: list[Shard] = field(default_factory=list)
    images: ImageLog = field(default_factory=ImageLog)
    has_claims: bool = False  # they are at `claims_url`, since a log may have millions
    labels: PossibleLabels | None = None


class Stager:
    """Streams sources into shards of posts in `folder`, so that no worker has to seek in a CSV."""

    def __init__(self, root: str, sources: list[str], settings: StagingSettings, folder: str) -> None:
        self.settings, self.folder = settings, folder
        self.finder = ImageFinder(root, settings.image_root, sources)

    def __call__(self, request: Request) -> Staged:
        source = request.source
        stamp = storage.current_stamp(source.url) if source.format in ("tar", "parquet") else None
        rows = open_rows(source, self.settings)
        if request.may_be_labels and (labels := PossibleLabels.recognise(source, rows, self.settings)):
            return Staged(source.name, labels=labels)
        images = TableImages(self.finder, source.name, request.rejected)
        carried, posts = read_posts(source, self.settings, images, rows)
        roles = column_roles(rows, source, self.settings)
        schema = pa.schema([*POST, *((name, pa.string()) for name in carried)])
        stem = f"{re.sub(r'[^A-Za-z0-9]+', '_', source.name)[-48:]}_{hashing.digest(source.name)[:8]}"
        shards, start = [], 0
        for chunk, work in _chunks(posts, self.settings.shard_size):
            content = _serialise(chunk, schema, source)
            name = f"{stem}-{start:010d}-{_content_digest(content)}"
            storage.write(f"{self.folder}/{name}.arrow", content)
            found = [image for post in chunk for image in post["images"]]
            missing = [image for post in chunk for image in post["missing_images"]]
            sample = [*chunk[:: 1 + len(chunk) // _SAMPLED_POSTS], chunk[-1]]
            shards.append(
                Shard(
                    name,
                    len(chunk),
                    work,
                    carried,
                    named_images=len(found) + len(missing),
                    missing_images=len(missing),
                    missing_examples=missing[:2],
                    labels=dict(Counter(post["label"] for post in chunk if post["label"]).most_common(MAX_CLASSES + 1)),
                    headers={role: roles[role] for role in ("id", "label") if role in roles},
                    sample_hashes=[post_hash(post) for post in sample],
                    self_contained=not missing and all(map(is_inside, found)),
                    containers={source.name: stamp} if stamp and any(map(is_inside, found)) else {},
                )
            )
            start += len(chunk)
        if has_claims := len(images.log.claims) > 0:
            storage.write(claims_url(self.folder, source.name), memoryview(images.log.claims).cast("B"))
            del images.log.claims[:]
        return Staged(source.name, shards, images.log, has_claims)


def claims_url(folder: str, source: str) -> str:
    return f"{folder}/{hashing.digest(source)}.claims"


def staged_shards(folder: str) -> set[str]:
    return {name.removesuffix(".arrow") for name in storage.listing(folder)}


def read_staged(folder: str, shard: str) -> pa.Table:
    content = storage.read(url := f"{folder}/{shard}.arrow")
    if not shard.endswith(_content_digest(content)):
        storage.remove_file(url)  # so that the next run stages it again
        raise DamagedFile.at(url)
    return pa.ipc.open_stream(content).read_all()


def _content_digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:_HASH_DIGITS]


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


def post_hash(post: dict[str, Any]) -> int:
    """Recognises a post wherever its row has moved."""
    content = "\0".join([post["text"] or "", *(image for image in post["images"] if not is_inside(image))])
    return int.from_bytes(hashlib.blake2b(content.encode(), digest_size=6).digest())
