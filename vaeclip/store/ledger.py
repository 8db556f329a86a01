"""What earlier runs read, so that terabytes of unchanged tar and Parquet files are not read again to be recognised."""

import json

from vaeclip import __version__, storage
from vaeclip.corpus.rows import Source
from vaeclip.errors import redact
from vaeclip.settings import CorpusSettings, EmbedSettings
from vaeclip.store.staging import Shard
from vaeclip.store.writer import Writer

LEDGER = "_sources.json"


class Ledger:
    """The shards of each source that has been read.

    A source is remembered between runs only if its posts depend on no other file, as a table's do on its images.
    """

    def __init__(self, writer: Writer, intact: dict[str, str], sources: list[Source], settings: EmbedSettings) -> None:
        self.draft = f"{writer.draft}/{LEDGER}"
        reading = storage.digest(__version__, settings.only(CorpusSettings), settings.shard_size)
        self.keys = {
            source.name: storage.digest(redact(source.url), source.version, reading)
            for source in sources
            if source.version
        }
        self.saved = {}
        for url in [self.draft, *[f"{writer.url}/{LEDGER}"] * (LEDGER in intact)]:
            try:
                self.saved = json.loads(storage.read(url))
                break
            except FileNotFoundError:
                continue
            except ValueError:
                storage.remove_file(self.draft)
        self.shards: dict[str, list[Shard]] = {
            name: [Shard(**shard) for shard in self.saved[key]] for name, key in self.keys.items() if key in self.saved
        }

    def save(self) -> None:
        entries = {
            key: [vars(shard) for shard in self.shards[name]]
            for name, key in self.keys.items()
            if name in self.shards and all(shard.self_contained for shard in self.shards[name])
        }
        if entries != self.saved:
            storage.write(self.draft, json.dumps(entries).encode())
            self.saved = entries
