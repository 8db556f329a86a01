"""What a reviewer reads after scoring: the queue of suspicious posts, as a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from vaeclip.copies.duplicates import duplicate_groups
from vaeclip.copies.fingerprints import describe
from vaeclip.evaluation.pages import one_a_group
from vaeclip.store.outputs import Output
from vaeclip.store.parts import Store, read_parts

_CELL_CHARACTERS = 2000


def spreadsheet(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """CSV in which no cell can be a formula. The byte-order mark tells Excel that it is UTF-8."""

    def safe(cell: Any) -> Any:
        if not isinstance(cell, str):
            return round(cell, 4) if isinstance(cell, float) else cell
        return "'" * cell.lstrip().startswith(tuple("=+-@＝＋－＠")) + cell[:_CELL_CHARACTERS]

    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(safe, row) for row in [header, *rows])
    return text.getvalue().encode("utf-8-sig")


def review_queue(store: Store, scores: Output, real: str | None, n: int) -> bytes:
    """The n most suspicious duplicate groups, each by its worst post. Memory follows n, not the store."""
    pool = 4 * n + 2000
    while True:
        rows, best = _most_suspicious(scores, real, pool)
        order = np.argsort(rows)
        groups = duplicate_groups(describe(store, rows[order], []))[np.argsort(order)] if len(rows) else rows
        chosen = one_a_group(np.arange(len(rows)), groups, n)
        if len(chosen) == n or len(rows) < pool:
            break
        pool *= 4
    posts = store.rows_at(rows[chosen], ["text", "images"]).to_pylist() if len(chosen) else []
    copies = np.bincount(groups)[groups[chosen]] - 1
    lines = (
        [rank, *score.values(), int(more), post["text"], " | ".join(post["images"])]
        for rank, (score, more, post) in enumerate(zip(best.take(chosen).to_pylist(), copies, posts), 1)
    )
    return spreadsheet(["rank", *best.column_names, "suspicious_copies", "text", "images"], lines)


def _most_suspicious(scores: Output, real: str | None, n: int) -> tuple[np.ndarray, pa.Table]:
    """Rows of the store and their scores, worst first. Without classes, suspicion is mismatch."""
    column = f"p_{real}" if real else "similarity"
    kept: list[pa.Table] = []
    start = 0
    for number, part in enumerate(read_parts(scores), 1):
        kept.append(
            part.append_column("row", pa.array(np.arange(start, start + len(part)))).filter(part[column].is_valid())
        )
        start += len(part)
        if number == len(scores.manifest["parts"]) or sum(map(len, kept)) > 4 * n:
            kept = [pa.concat_tables(kept).sort_by(column).slice(0, n)]
    return kept[0]["row"].to_numpy(), kept[0].drop_columns("row")
