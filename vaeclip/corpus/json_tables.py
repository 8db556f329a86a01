"""JSON Lines and JSON arrays. Numbers are kept as written, so long ids stay exact."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from vaeclip.corpus.columns import plain
from vaeclip.corpus.rows import Rows, Source, text_stream
from vaeclip.errors import VaeclipError
from vaeclip.settings import CorpusSettings

parse_json = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False).decode


def read_json(source: Source, settings: CorpusSettings) -> Rows:
    # Any record may bring a new key, or another spelling of one, so the keys take a pass of their own.
    first_spelling: dict[str, str] = {}
    columns = {
        key: first_spelling.setdefault(plain(key), key)
        for key in dict.fromkeys(key for record in _objects(source.url, settings.encoding) for key in record)
    }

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
        lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(file, 1) if line.strip())
        number, line = next(lines, (0, ""))
        if not line:
            raise VaeclipError(f"{url} is empty.")
        try:
            if line.lstrip().startswith("["):
                for position, value in enumerate(parse_json(line + file.read()), 1):
                    yield f"item {position}", value
            else:
                for number, line in itertools.chain([(number, line)], lines):  # noqa: B020
                    yield f"line {number}", parse_json(line.rstrip())
        except json.JSONDecodeError as error:
            raise VaeclipError(
                f"{url}, line {number + error.lineno - 1}: not valid JSON ({error.msg}). "
                "Give one object a line, or one array of objects."
            ) from None
