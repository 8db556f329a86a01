"""One staged shard to one part of the store."""

import posixpath
from dataclasses import dataclass

import pyarrow as pa

from vaeclip import hashing, storage
from vaeclip.corpus.images import fetch
from vaeclip.corpus.posts import STORED_FIELDS
from vaeclip.errors import VaeclipError
from vaeclip.features.backbone import Backbone
from vaeclip.features.checkpoint import find_checkpoint
from vaeclip.features.cues import write_cues
from vaeclip.features.pixels import Preprocessor
from vaeclip.features.post_encoder import MAX_IMAGES_A_POST, DecodedPost, PostEncoder, decode_all
from vaeclip.store.columns import EMBEDDINGS, HASHES
from vaeclip.store.parts import read_part, summarise_store_part, write_part
from vaeclip.store.resume import WrittenPart
from vaeclip.store.staging import EncodedShard, Task, read_staged
from vaeclip.store.writer import in_draft


@dataclass(frozen=True)
class DecodedShard:
    task: Task
    part: str
    images_gone: int  # since the corpus was read
    posts: pa.Table
    decoded: list[DecodedPost]


class ShardDecoder:
    def __init__(self, encoder: str, weights: str, threads: int) -> None:
        self.preprocessor, self.threads = Preprocessor(find_checkpoint(encoder, weights)), threads

    def __call__(self, task: Task) -> DecodedShard:
        posts = read_staged(task.staged, task.shard.name)
        found, missing = posts["images"].to_pylist(), posts["missing_images"].to_pylist()
        wanted = (reference for references in found for reference in references[:MAX_IMAGES_A_POST])
        _refuse_rewritten(task)
        decoded = decode_all(self.preprocessor, fetch(task.root, wanted), self.threads)
        _refuse_rewritten(task)
        contents = []
        for text, names, lost in zip(posts["text"].to_pylist(), found, missing):
            images = [decoded.get(name, "too_many_images") for name in names]
            contents.append(DecodedPost.of(text, images + ["image_missing"] * len(lost)))
        part = task.part
        if gone := {name for name, image in decoded.items() if image == "image_missing"}:
            # These went after the corpus was read. Under another name, the part is redone if they come back.
            stem, suffix = posixpath.splitext(part)
            part = stem + hashing.digest(sorted(gone)) + suffix
            missing = [lost + [name for name in names if name in gone] for names, lost in zip(found, missing)]
            found = [[name for name in names if name not in gone] for names in found]
            for column, values in (("images", found), ("missing_images", missing)):
                posts = posts.drop_columns(column).append_column(column, pa.array(values, posts[column].type))
        return DecodedShard(task, part, len(gone), posts, contents)


def _refuse_rewritten(task: Task) -> None:
    """Images are read from a tar or Parquet file by position. In a rewritten file, those are other posts' images."""
    for name, stamp in task.shard.containers.items():
        if storage.current_stamp(url := f"{task.root}/{name}") != stamp:
            raise VaeclipError(f"{url} changed while the job ran. Run the same command again; finished work is kept.")


class ShardEncoder:
    """Takes a decoded shard, or decodes one itself. `node` is recorded with each part that it writes."""

    def __init__(
        self,
        encoder: str,
        weights: str,
        precision: str,
        device: str,
        threads: int,
        node: str | None,
        embeds_texts: bool = True,
    ) -> None:
        self.node, self.embeds_texts = node, embeds_texts
        self.decode = ShardDecoder(encoder, weights, threads)
        self.encode = PostEncoder(Backbone(find_checkpoint(encoder, weights), precision, device, threads))

    def __call__(self, given: Task | DecodedShard) -> EncodedShard:
        shard = self.decode(given) if isinstance(given, Task) else given
        task, posts = shard.task, shard.posts
        for url, checksum in task.reusable.items():
            self.encode.remember(read_part(url, EMBEDDINGS + HASHES, checksum))
        if task.writes_cues:
            write_cues(task.draft, self._embed_phrases)

        columns = {name: posts[name] for name in STORED_FIELDS} | self.encode(shard.decoded, self.embeds_texts)
        for name in task.carried:
            columns[name] = posts[name] if name in posts.column_names else pa.nulls(len(posts), pa.string())
        part = pa.table(columns, metadata={"precision": self.encode.backbone.precision})
        checksum = write_part(task.target if shard.part == task.part else in_draft(task.draft, shard.part), part)
        entry = summarise_store_part(shard.part, part).model_copy(update={"node": self.node})
        return EncodedShard(task.part, WrittenPart(entry, checksum), shard.images_gone)

    def _embed_phrases(self, phrases: list[str]) -> list[list[float]]:
        vectors = self.encode([DecodedPost.of(phrase, []) for phrase in phrases])["text_embedding"]
        return vectors.cast(pa.list_(pa.float32())).to_pylist()
