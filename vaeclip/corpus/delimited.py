"""CSV and TSV as people and spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterator

from vaeclip.corpus.rows import (
    HEADER_SEARCH_ROWS,
    MAX_ROW_CHARACTERS,
    Rows,
    Source,
    header_likeness,
    header_names,
    is_filler,
    lines,
    text_stream,
)
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import VaeclipError

_HEADER_CHARACTERS = 200_000  # of each of the first lines, which are read to find the header


def read_delimited(source: Source, settings: CorpusSettings) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with text_stream(source.url, settings.encoding) as file:
        head = [line[:_HEADER_CHARACTERS] for line in itertools.islice(lines(file, source.url), HEADER_SEARCH_ROWS)]
    if not "".join(head).strip():
        raise VaeclipError(f"{source.url} is empty.")
    if "\0" in head[0]:
        raise VaeclipError(f"{source.url} is not plain text. If it is UTF-16, pass --encoding utf-16.")
    candidates = [
        (number, delimiter, next(csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(head)
        for delimiter in ",\t;|"
    ]
    skip, delimiter, header = max(candidates, key=lambda candidate: header_likeness(candidate[2], settings))
    columns = header_names(header, settings, source.url)
    if len(head[skip]) == _HEADER_CHARACTERS:
        raise VaeclipError(f"{source.url}, line {skip + 1}: a header may have {_HEADER_CHARACTERS:,} characters.")

    def records() -> Iterator[dict[str, str]]:
        for line, cells in _cells(source.url, settings.encoding, skip, delimiter):
            if is_filler(cells, header):
                continue
            if any(header[len(cells) :]) or any(cell.strip() for cell in cells[len(header) :]):
                raise VaeclipError(
                    f"{source.url}, line {line}: {len(cells)} cells where the header has {len(header)}. Put quotes "
                    f"around cells that hold {delimiter!r} or a line break, and remove notes below the table."
                )
            yield dict(zip(columns, cells))

    return Rows(columns, records())


def _cells(url: str, encoding: str, skip: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with its line number."""
    line_a_row = delimiter == "\t" and _has_a_row_a_line(url, encoding, skip)
    with text_stream(url, encoding) as file:
        rows = lines(file, url)
        header, *_ = itertools.islice(rows, skip, skip + 1)
        if line_a_row:
            for number, line in enumerate(rows, skip + 2):
                yield number, [_unquoted(cell) for cell in line.rstrip("\r\n").split("\t")]
            return
        reader = csv.reader(rows, delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in header)
        start = skip + 2
        try:
            for cells in reader:
                yield start, cells
                start = skip + 2 + reader.line_num
        except csv.Error as error:
            raise VaeclipError(
                f'{url}, line {start}: {error}. Close the quoted cell, and write a quote inside it as "".'
            ) from None


def _has_a_row_a_line(url: str, encoding: str, skip: int) -> bool:
    """Many TSV files quote nothing, so a post's own opening quote must not swallow the rows after it."""
    with text_stream(url, encoding) as file:
        return len({line.count("\t") for line in itertools.islice(lines(file, url), skip, None) if line.strip()}) == 1


def _unquoted(cell: str) -> str:
    is_wrapped = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"') if is_wrapped else cell
