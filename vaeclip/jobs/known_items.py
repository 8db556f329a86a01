"""What `--known` names, as a store: a store itself, or a corpus that is embedded inside the job's output."""

from dataclasses import dataclass

import pyarrow as pa

from vaeclip import hashing, storage
from vaeclip.corpus.columns import describing_columns
from vaeclip.corpus.opening import Corpus, open_corpus
from vaeclip.corpus.times import time_column
from vaeclip.features.checkpoint import find_checkpoint
from vaeclip.jobs.embed import Embedding
from vaeclip.jobs.settings import MatchSettings
from vaeclip.store.reader import Store, is_meant_as_store


@dataclass(frozen=True)
class KnownSource:
    """It is opened first, so that a mistyped path or column fails before any work is done."""

    items: Store | Corpus
    settings: MatchSettings

    @classmethod
    def open(cls, known: storage.PathLike, settings: MatchSettings) -> "KnownSource":
        url = storage.absolute(known)
        return cls(Store(url) if is_meant_as_store(url) else open_corpus(url, settings), settings)

    @property
    def is_corpus(self) -> bool:
        return isinstance(self.items, Corpus)

    def inputs(self) -> list[str]:
        files = [source.url for source in self.items.sources] if isinstance(self.items, Corpus) else []
        return [self.items.url, *files, *self.settings.image_root]

    def as_store(self, posts: Store, out: str) -> Store:
        """With the encoder of `posts`. A store in `out` only saves work, so it simply follows its corpus."""
        if isinstance(self.items, Store):
            self.items.check_same_encoder(posts.encoder, f"Matching with {posts.url}")
            return self.items
        checkpoint = find_checkpoint(self.settings.encoder or posts.encoder.name, posts.encoder.weights)
        settings = self.settings.model_copy(update={"overwrite": True, "allow_removals": True})
        if posts.manifest.precision == ["fp32"]:
            settings = settings.preferring_fp32()
        return Embedding(self.items, checkpoint, settings).write_store(out, inside_output=True)

    def describing_columns(self, known: Store) -> list[str]:
        """A store's text encoder has read its texts alone."""
        return describing_columns(known.manifest.carried) if self.is_corpus else []


def list_items(known: Store, describing: list[str]) -> pa.Table:
    """The `key` of each known item, and its `identity`: a hash of all that decides which posts it matches."""
    dated = filter(None, [time_column(known.manifest.carried)])
    columns = ["id", "label", "text_hash", "image_hashes", "missing_images", *describing, *dated]
    keys, identities = [], []
    for part in known.scan(["key", *columns]):
        keys += part["key"].chunks
        identities += [hashing.hash63(repr(row)) for row in zip(*(part[name].to_pylist() for name in columns))]
    return pa.table({"key": pa.chunked_array(keys), "identity": pa.array(identities, pa.int64())})
