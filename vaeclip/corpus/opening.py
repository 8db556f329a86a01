"""A corpus as a job first sees it: its sources, checked before anything heavy loads."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from vaeclip import storage
from vaeclip.corpus.finder import ImageFinder, TableImages
from vaeclip.corpus.label_tables import PossibleLabels
from vaeclip.corpus.posts import open_rows, read_posts
from vaeclip.corpus.rows import Rows, Source
from vaeclip.corpus.settings import CorpusSettings, LabelSettings
from vaeclip.corpus.sources import find_sources
from vaeclip.errors import VaeclipError

_QUICK_TO_OPEN_BYTES = 2**22


@dataclass(frozen=True)
class Corpus:
    url: str  # a file, a folder or a glob
    sources: list[Source]

    @property
    def root(self) -> str:
        """The folder that image references are relative to."""
        return self.sources[0].root


def open_corpus(path: storage.PathLike, settings: CorpusSettings) -> Corpus:
    """A mistyped path or column fails here."""
    url = storage.absolute(path)
    sources = find_sources(url)
    if isinstance(settings, LabelSettings) and settings.labels:  # the job's own table of labels may lie among them
        sources = [source for source in sources if source.url != storage.absolute(settings.labels)] or sources
    first = sources[0]
    if first.format in ("delimited", "parquet") or first.size < _QUICK_TO_OPEN_BYTES:  # those two have a header
        rows = open_rows(first, settings)
        if not _may_be_labels(first, rows, sources, settings):
            read_posts(first, settings, rows=rows)
    return Corpus(url, sources)


def content_digest(corpus: Corpus, settings: CorpusSettings, image_roots: Sequence[str]) -> str:
    """A digest that changes with any post, image or label. It reads every source."""
    total = hashlib.sha256()
    finder = ImageFinder(corpus.root, image_roots, [source.name for source in corpus.sources])

    def add_posts(source: Source, rows: Rows | None = None) -> None:
        _, posts = read_posts(source, settings, TableImages(finder, source.name), rows)
        for post in posts:
            total.update(json.dumps(post).encode())

    for source in corpus.sources:
        rows = open_rows(source, settings)
        if _may_be_labels(source, rows, corpus.sources, settings):
            total.update(f"{storage.file_checksum(source.url)}".encode())
            with suppress(VaeclipError):  # it may hold posts after all, and then their images count too
                add_posts(source)
        else:
            add_posts(source, rows)
    return total.hexdigest()


def _may_be_labels(source: Source, rows: Rows, sources: list[Source], settings: CorpusSettings) -> bool:
    return len(sources) > 1 and PossibleLabels.recognise(source, rows, settings) is not None
