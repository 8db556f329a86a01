"""What earlier runs read, so that terabytes of unchanged tar and Parquet files are not read again to be recognised."""

import json

from vaeclip import __version__, hashing, storage
from vaeclip.corpus.rows import Source
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import redact
from vaeclip.store.settings import StagingSettings
from vaeclip.store.staging import Shard
from vaeclip.store.writer import Writer

LEDGER = "_sources.json"


class Ledger:
    """The shards of each source that has been read.

    A source is remembered between runs only if its posts depend on no other file, as a table's do on its images.
    """

    def __init__(
        self, writer: Writer, intact: dict[str, str], sources: list[Source], settings: StagingSettings
    ) -> None:
        self.draft = f"{writer.draft}/{LEDGER}"
        reading = hashing.digest(__version__, settings.only(CorpusSettings), settings.shard_size)
        self.digests = {
            source.name: hashing.digest(redact(source.url), source.version, reading)
            for source in sources
            if source.version
        }
        self.saved = {}
        self.is_published = LEDGER in intact
        published = [f"{writer.url}/{LEDGER}"] if self.is_published else []
        for url in [self.draft, *published]:
            try:
                self.saved = json.loads(storage.read(url))
                break
            except FileNotFoundError:
                continue
            except ValueError:
                storage.remove_file(self.draft)
        self.shards: dict[str, list[Shard]] = {
            name: [Shard(**shard) for shard in self.saved[digest]]
            for name, digest in self.digests.items()
            if digest in self.saved
        }

    def files(self) -> list[str]:
        """The ledger's file, if the store has one."""
        return [LEDGER] if self.is_published or storage.info(self.draft) else []

    def save(self) -> None:
        entries = {
            digest: [vars(shard) for shard in self.shards[name]]
            for name, digest in self.digests.items()
            if name in self.shards and all(shard.self_contained for shard in self.shards[name])
        }
        if entries != self.saved:
            storage.write(self.draft, json.dumps(entries).encode())
            self.saved = entries
