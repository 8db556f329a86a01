"""Excel workbooks. Every visible sheet with a header is read."""

import io
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from vaeclip import storage
from vaeclip.corpus.columns import assign_roles, plain
from vaeclip.corpus.rows import HEADER_SEARCH_ROWS, Rows, Source, header_likeness, header_names, is_filler
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import VaeclipError

# Excel keeps 15 significant digits of a number.
_ROUNDED_FROM = 1e15


def read_workbook(source: Source, settings: CorpusSettings) -> Rows:
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(storage.read(source.url)))
        sheets = [
            (sheet.name, book.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(skip_empty_area=False))
            for sheet in book.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible
        ]
    except CalamineError as error:
        raise VaeclipError(f"{source.url} is not a readable workbook ({error}). Save it again as xlsx.") from None
    tables = []
    for name, grid in sheets:
        if grid:
            header = max(grid[:HEADER_SEARCH_ROWS], key=lambda cells: header_likeness(cells, settings))
            tables.append((name, grid, header, header_likeness(header, settings)[0]))
    if not tables:
        raise VaeclipError(f"{source.url} is empty.")
    # A sheet of notes may hold a word such as "title"; posts are on the sheets with two known names or the most.
    enough = min(2, max(known for *_, known in tables))
    spelling: dict[str, str] = {}
    records: list[dict[str, Any]] = []
    for name, grid, header, known in tables:
        if known < enough:
            continue
        where = f"{source.url}, sheet {name!r}"
        columns = [spelling.setdefault(plain(column), column) for column in header_names(header, settings, where)]
        id_column = assign_roles(columns, settings, where).get("id", "")
        top = grid.index(header) + 1
        for number, cells in enumerate(grid[top:], top + 1):
            if not is_filler(cells, header):
                records.append(dict(zip(columns, cells)))
                if isinstance(value := records[-1].get(id_column), float | int) and abs(value) >= _ROUNDED_FROM:
                    raise VaeclipError(
                        f"{where}, row {number}: the id {value} is stored as a number, and Excel rounds those to 15 "
                        "digits. Export the ids again into a column formatted as text."
                    )
    return Rows(list(spelling.values()), records)
