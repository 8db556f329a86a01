"""What a reviewer reads after scoring: the queue of suspicious posts, and the verdicts that changed."""

import csv
import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from vaeclip import storage
from vaeclip.evaluation.pages import one_a_group
from vaeclip.grouping.duplicates import duplicate_groups
from vaeclip.grouping.fingerprints import describe
from vaeclip.store.outputs import Output
from vaeclip.store.parts import Store, read_part

_CELL_CHARACTERS = 2000
_MOST_CHANGES = 100_000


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
    for number, part in enumerate(_parts(scores, None), 1):
        kept.append(
            part.append_column("row", pa.array(np.arange(start, start + len(part)))).filter(part[column].is_valid())
        )
        start += len(part)
        if number == len(scores.manifest["parts"]) or sum(map(len, kept)) > 4 * n:
            kept = [pa.concat_tables(kept).sort_by(column).slice(0, n)]
    return kept[0]["row"].to_numpy(), kept[0].drop_columns("row")


def compare_verdicts(old: Output, new: Output) -> tuple[list[dict[str, Any]], bytes]:
    """Counts of each move from an old verdict to a new one, and the changed posts as a spreadsheet.

    Posts are matched by id, and the rows of a repeated id by their order. DuckDB spills the join to disk.
    """
    import duckdb

    schema = pa.schema({"id": pa.string(), "prediction": pa.string(), "row": pa.int64()})

    def batches(scores: Output) -> Iterator[pa.RecordBatch]:
        start = 0
        for part in _parts(scores, ["id", "prediction"]):
            yield from part.append_column("row", pa.array(np.arange(start, start + len(part)))).to_batches()
            start += len(part)

    with (
        tempfile.TemporaryDirectory(dir=storage.cache_folder("compare")) as folder,
        duckdb.connect(
            f"{folder}/verdicts.db",
            config={
                "memory_limit": "160MB",
                "threads": 1,
                "preserve_insertion_order": False,
                "autoinstall_known_extensions": False,
            },
        ) as database,
    ):
        for name, scores in (("old", old), ("new", new)):
            database.register("given", pa.RecordBatchReader.from_batches(schema, batches(scores)))
            database.execute(
                f"""create table {name}_scores as select id, coalesce(prediction, '(no score)') as verdict,
                row_number() over (partition by id order by row) as repeat from given"""
            )
        database.execute(
            """create table moves as
            select id, coalesce(a.verdict, '(absent)') as was, coalesce(b.verdict, '(absent)') as now
            from old_scores a full join new_scores b using (id, repeat)"""
        )
        counts = database.execute("select was, now, count(*) from moves group by all order by 3 desc, 1, 2").fetchall()
        changed = database.execute(
            "select * from moves where was != now order by '(absent)' in (was, now), id limit ?", [_MOST_CHANGES]
        ).fetchall()
    return [dict(zip(("old", "new", "posts"), row)) for row in counts], spreadsheet(["id", "old", "new"], changed)


def _parts(scores: Output, columns: list[str] | None) -> Iterator[pa.Table]:
    return (read_part(f"{scores.url}/{part['name']}", columns) for part in scores.manifest["parts"])
