"""What every reader returns, and the text streams and header rules that they share."""

import datetime
import gzip
import io
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from vaeclip import storage
from vaeclip.corpus.columns import known_names, plain
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import VaeclipError

HEADER_SEARCH_ROWS = 30
MAX_ROW_CHARACTERS = 16_000_000  # past this, a quote or a bracket was probably never closed
MAX_COLUMNS = 2500
_LONGEST_NAME = 1000  # characters of a cell that are read to see whether it names a column


@dataclass(frozen=True)
class Source:
    """One file, or one folder of small files, that a single worker reads."""

    root: str
    name: str  # relative to root; a folder's ends in a slash
    format: str
    size: int = 0
    version: str | None = None  # changes whenever a file is written; a folder has none

    @property
    def url(self) -> str:
        return f"{self.root}/{self.name}".rstrip("/")


@dataclass(frozen=True)
class Rows:
    columns: list[str]
    records: Iterable[dict[str, Any]]
    in_file: tuple[str, ...] = ()  # columns whose cells are `FoundImage` images


@dataclass(frozen=True)
class FoundImage:
    """An image that has been found: its reference (see `corpus.images`) and a stamp that changes with it."""

    reference: str
    stamp: str


Reader = Callable[[Source, CorpusSettings], Rows]


@contextmanager
def text_stream(url: str, encoding: str, newline: str = "") -> Iterator[IO[str]]:
    try:
        with storage.stream(url, unzip=True) as file:
            yield io.TextIOWrapper(file, encoding=encoding, newline=newline)  # type: ignore[type-var]
    except UnicodeError as error:
        raise VaeclipError(
            f"{url} is not {encoding.removesuffix('-sig')} text ({error}). "
            "Name its encoding with --encoding, such as utf-16, cp1252 or gb18030."
        ) from None
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise VaeclipError(f"Cannot read {url}: {error}") from None


def lines(file: IO[str], url: str) -> Iterator[str]:
    """The lines of a text file. One that is too long is refused before all of it is in memory."""
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{url}, line {number}")
        yield line


def too_long(where: str) -> VaeclipError:
    return VaeclipError(f"{where} is too long: a row may have {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it.")


def too_deep(where: str) -> VaeclipError:
    return VaeclipError(f"{where} holds JSON that is nested too deeply to read. Remove that post.")


def refuse_many_columns(count: int, where: str) -> None:
    if count > MAX_COLUMNS:
        raise VaeclipError(f"{where} has over {MAX_COLUMNS:,} columns. Save it without those that you do not need.")


def cell_text(value: Any) -> str | None:
    """A cell of any type as the text that a person would have typed."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def header_likeness(cells: Sequence[Any], settings: CorpusSettings) -> tuple[int, int]:
    """Higher for the header than for a title above it or a row below it."""
    names = {plain(str(cell)[:_LONGEST_NAME]) for cell in cells[:MAX_COLUMNS]} - {""}
    known = len(names & known_names(settings))
    return known, len(names) if known else 0


def header_names(cells: Sequence[Any], settings: CorpusSettings, where: str) -> list[str]:
    """Distinct names for a header's cells. Blank ones at its end, which Excel adds, do not count toward the limit."""
    texts = [(cell_text(cell) or "").strip("\ufeff").strip() for cell in cells]
    last_named = max((position for position, text in enumerate(texts, 1) if text), default=0)
    refuse_many_columns(last_named, where)
    names, taken, known = [], set(), known_names(settings)
    for position, name in enumerate(texts[:MAX_COLUMNS]):
        repeated = plain(name) in taken
        if repeated and plain(name) in known:
            raise VaeclipError(f"{where} has two columns called {name!r}. Rename one.")
        names.append(f"{name or 'column'}_{position + 1}" if repeated or not name else name)
        taken.add(plain(names[-1]))
    return names


def is_filler(cells: Sequence[Any], header: Sequence[Any]) -> bool:
    """A blank row, or the header again where files were joined."""
    return cells == header or not any(str(cell).strip() for cell in cells)
