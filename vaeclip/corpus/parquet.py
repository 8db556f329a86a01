"""Parquet tables, with image names or the images' own bytes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vaeclip import storage
from vaeclip.corpus.rows import FoundImage, Rows, Source
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import VaeclipError


def read_parquet(source: Source, settings: CorpusSettings) -> Rows:
    with _open(source.url) as file:
        schema = file.schema_arrow
    in_file = tuple(field.name for field in schema if _holds_bytes(field.type))

    def located(value: Any, reference: str) -> FoundImage | str | None:
        if content := _bytes(value):
            return FoundImage(reference, hashlib.sha256(content).hexdigest()[:16])
        return value.get("path") if isinstance(value, dict) else None

    def records() -> Iterator[dict[str, Any]]:
        with _open(source.url) as file:
            rows = (
                row
                for batch in file.iter_batches(32 if in_file else 1024, use_threads=False)
                for row in batch.to_pylist()
            )
            for number, row in enumerate(rows):
                for column in in_file:
                    row[column] = [
                        located(value, f"{source.name}::row:{number}:{position}:{column}")
                        for position, value in enumerate(_as_list(row[column]))
                    ]
                yield row

    return Rows(schema.names, records(), in_file)


def embedded_images(
    url: str, column: str, places: list[tuple[int, int]]
) -> Iterator[tuple[tuple[int, int], bytes | None]]:
    """The image at each row and position, reading only their row groups and a few rows at a time."""
    wanted = defaultdict(list)
    for row, position in places:
        wanted[row].append(position)
    with _open(url) as file:
        start = 0
        for group in range(file.num_row_groups):
            number, start = start, start + file.metadata.row_group(group).num_rows
            last = max((row for row in wanted if number <= row < start), default=-1)
            batches = file.iter_batches(32, row_groups=[group], columns=[column], use_threads=False)
            while number <= last:
                for value in next(batches).column(0):
                    if number in wanted:
                        images = _as_list(value.as_py())
                        yield from (((number, position), _bytes(images[position])) for position in wanted[number])
                    number += 1


@contextmanager
def _open(url: str) -> Iterator[pq.ParquetFile]:
    try:
        with storage.stream(url) as file:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except pa.ArrowInvalid as error:
        raise VaeclipError(f"{url} is not a readable Parquet file: {error}") from None


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _holds_bytes(kind.value_type)
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _bytes(value: Any) -> bytes | None:
    return value["bytes"] if isinstance(value, dict) else value
