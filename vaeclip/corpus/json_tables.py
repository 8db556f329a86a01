"""JSON Lines and JSON arrays. Numbers are kept as written, so long ids stay exact."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from vaeclip.corpus.columns import plain
from vaeclip.corpus.rows import (
    MAX_ROW_CHARACTERS,
    Rows,
    Source,
    lines,
    refuse_many_columns,
    text_stream,
    too_deep,
    too_long,
)
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import VaeclipError

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
parse_json = _DECODER.decode
_CHUNK = 2**20  # characters
_BLANKS = re.compile(r"[\s\ufeff]*")


def read_json(source: Source, settings: CorpusSettings) -> Rows:
    # Any record may bring a new key, or another spelling of one, so the keys take a pass of their own.
    keys: dict[str, Any] = {}
    for record in _objects(source.url, settings.encoding):
        keys |= dict.fromkeys(record)
        refuse_many_columns(len(keys), source.url)
    first_spelling: dict[str, str] = {}
    columns = {key: first_spelling.setdefault(plain(key), key) for key in keys}

    def records() -> Iterator[dict[str, Any]]:
        for record in _objects(source.url, settings.encoding):
            row: dict[str, Any] = {}
            for key, value in record.items():
                if row.get(columns[key]) is None or key in ("id", "text"):
                    row[columns[key]] = value
            yield row

    return Rows(list(first_spelling.values()), records())


def _objects(url: str, encoding: str) -> Iterator[dict[str, Any]]:
    for where, value in _values(url, encoding):
        if not isinstance(value, dict):
            raise VaeclipError(f"{url}, {where}: expected an object, one a post, but found {str(value)[:40]!r}.")
        yield value


def _values(url: str, encoding: str) -> Iterator[tuple[str, Any]]:
    with text_stream(url, encoding) as file:
        first = _Cursor(file, url).next_mark()
    if not first:
        raise VaeclipError(f"{url} is empty.")
    with text_stream(url, encoding) as file:
        cursor = _Cursor(file, url)
        try:
            yield from cursor.items() if first == "[" else cursor.lines()
        except json.JSONDecodeError as error:
            raise VaeclipError(
                f"{url}, line {cursor.lines_passed + error.lineno}: not valid JSON ({error.msg}). "
                "Give one object a line, or one array of objects."
            ) from None
        except RecursionError:
            raise too_deep(f"{url}, line {cursor.line}") from None


class _Cursor:
    """Reads one value at a time, so that memory follows the largest post and not the file."""

    def __init__(self, file: IO[str], url: str) -> None:
        self.file, self.url = file, url
        self.text, self.at, self.lines_passed = "", 0, 0

    @property
    def line(self) -> int:
        return self.lines_passed + self.text.count("\n", 0, self.at) + 1

    def lines(self) -> Iterator[tuple[str, Any]]:
        for line in lines(self.file, self.url):
            if line := line.lstrip("\ufeff").rstrip():
                yield f"line {self.lines_passed + 1}", parse_json(line)
            self.lines_passed += 1

    def items(self) -> Iterator[tuple[str, Any]]:
        self._pass("[")
        position = 0
        while self.next_mark() != "]":
            if position:
                self._pass(",")
            position += 1
            yield f"item {position}", self._value()
        self._pass("]")
        if self.next_mark():
            raise json.JSONDecodeError("Extra data", self.text, self.at)

    def next_mark(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self.at = _BLANKS.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _pass(self, mark: str) -> None:
        if self.next_mark() != mark:
            raise json.JSONDecodeError(f"Expecting {mark!r}", self.text, self.at)
        self.at += 1

    def _value(self) -> Any:
        self.next_mark()
        while True:
            try:
                value, self.at = _DECODER.raw_decode(self.text, self.at)
                return value
            except json.JSONDecodeError as error:  # perhaps only cut by the end of the chunk
                if len(self.text) - self.at > MAX_ROW_CHARACTERS:
                    self._refuse_item(error)
                if not self._read_more():
                    raise

    def _refuse_item(self, error: json.JSONDecodeError) -> None:
        if error.msg.startswith("Unterminated") or error.pos - self.at > MAX_ROW_CHARACTERS:
            raise too_long(f"{self.url}, line {self.line}") from None
        raise error

    def _read_more(self) -> bool:
        if more := self.file.read(max(_CHUNK, len(self.text) - self.at)):
            self.lines_passed += self.text.count("\n", 0, self.at)
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
