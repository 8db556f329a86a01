"""CSV for people to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

_CELL_CHARACTERS = 2000
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def spreadsheet(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """No cell can be a formula. The byte-order mark tells Excel that the file is UTF-8."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_safe, row) for row in [header, *rows])
    return text.getvalue().encode("utf-8-sig")


def _safe(cell: Any) -> Any:
    if isinstance(cell, float):
        return round(cell, 4)
    if isinstance(cell, str):
        prefix = "'" if cell.lstrip().startswith(_FORMULA_STARTS) else ""
        return prefix + cell[:_CELL_CHARACTERS]
    return cell
