"""What a reviewer reads after scoring: the queue of suspicious posts."""

import numpy as np
import pyarrow as pa

from vaeclip.copies.duplicates import duplicate_groups, first_of_each_group
from vaeclip.features.fingerprints import load_fingerprints
from vaeclip.manifest import ScoresManifest
from vaeclip.review.spreadsheet import spreadsheet
from vaeclip.store.outputs import Output
from vaeclip.store.parts import read_parts
from vaeclip.store.reader import Store


def review_queue(store: Store, scores: Output[ScoresManifest], ranked_by: str, n: int) -> bytes:
    """The n most suspicious duplicate groups, each by its worst post. Memory follows n, not the store.

    `ranked_by` is the column of the scores that is lowest for the most suspicious posts.
    """
    candidates = 4 * n + 2000
    while True:  # copies may fill the candidates, and then more are needed
        rows, worst = _lowest_scores(scores, ranked_by, candidates)
        groups = _groups_of(store, rows)
        chosen = first_of_each_group(np.arange(len(rows)), groups, n)
        if len(chosen) == n or len(rows) < candidates:
            break
        candidates *= 4
    posts = store.rows_at(rows[chosen], ["text", "images"]).to_pylist() if len(chosen) else []
    copies = np.bincount(groups)[groups[chosen]] - 1
    lines = (
        [rank, *score.values(), int(count), post["text"], " | ".join(post["images"])]
        for rank, (score, count, post) in enumerate(zip(worst.take(chosen).to_pylist(), copies, posts), 1)
    )
    return spreadsheet(["rank", *worst.column_names, "suspicious_copies", "text", "images"], lines)


def _groups_of(store: Store, rows: np.ndarray) -> np.ndarray:
    """Duplicate groups among some rows, which may come in any order."""
    if not len(rows):
        return rows
    ascending, order = np.unique(rows, return_inverse=True)
    return duplicate_groups(load_fingerprints(store, ascending))[order]


def _lowest_scores(scores: Output[ScoresManifest], column: str, n: int) -> tuple[np.ndarray, pa.Table]:
    """The n rows that are lowest in a column, with their scores, lowest first."""

    def lowest(tables: list[pa.Table]) -> pa.Table:
        return pa.concat_tables(tables).sort_by(column).slice(0, n)

    kept: list[pa.Table] = []
    start = 0
    for part in read_parts(scores):
        numbered = part.append_column("row", pa.array(np.arange(start, start + len(part))))
        kept.append(numbered.filter(part[column].is_valid()))
        start += len(part)
        if sum(map(len, kept)) > 4 * n:
            kept = [lowest(kept)]
    found = lowest(kept)
    return found["row"].to_numpy(), found.drop_columns("row")
