"""The posts whose verdict differs between two sets of scores, in memory that does not follow their size.

The two sets are joined by a hash join on disk. DuckDB's own join is a little faster, but needs a third more memory.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from vaeclip import cache
from vaeclip.manifest import ScoresManifest
from vaeclip.review.spreadsheet import spreadsheet
from vaeclip.store.outputs import Output
from vaeclip.store.parts import read_blocks

MOST_CHANGES = 100_000
_ABSENT = "(absent)"
_ROWS_AT_ONCE = 50_000
_MOST_BUCKETS = 200  # each is an open file
_VERDICTS = pa.schema({"id": pa.string(), "prediction": pa.string()})


def compare_verdicts(old: Output[ScoresManifest], new: Output[ScoresManifest]) -> tuple[list[dict[str, Any]], bytes]:
    """Counts of each move from an old verdict to a new one, and the changed posts as a spreadsheet.

    Posts are matched by id, and the rows of a repeated id by their order.
    """
    rows = max(sum(part.rows for part in scores.manifest.parts) for scores in (old, new))
    buckets = min(1 + rows // _ROWS_AT_ONCE, _MOST_BUCKETS)
    counts, changed = Counter[tuple[str, str]](), None
    with tempfile.TemporaryDirectory(dir=cache.folder("compare")) as folder:
        # Equal ids fall into the same bucket of both sets, so one pair of buckets is joined at a time.
        for was, now in zip(_by_id(old, Path(folder, "old"), buckets), _by_id(new, Path(folder, "new"), buckets)):
            if was.empty and now.empty:
                continue
            moves = was.merge(now, "outer", ["id", "repeat"], suffixes=("_old", "_new")).fillna(_ABSENT)
            moves = moves.drop(columns="repeat").set_axis(["id", "old", "new"], axis=1)
            counts.update(moves.value_counts(["old", "new"]).to_dict())
            moves = moves[moves["old"] != moves["new"]]
            moves = moves.assign(absent=(moves["old"] == _ABSENT) | (moves["new"] == _ABSENT))
            changed = pd.concat([changed, moves]).sort_values(["absent", "id"])[:MOST_CHANGES]
    assert changed is not None
    ordered = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return (
        [{"old": was, "new": now, "posts": posts} for (was, now), posts in ordered],
        spreadsheet(["id", "old", "new"], changed.drop(columns="absent").itertuples(index=False)),
    )


def _by_id(scores: Output[ScoresManifest], stem: Path, buckets: int) -> Iterator[pd.DataFrame]:
    """The verdicts, sorted on disk into buckets by a hash of the id. Rows keep their order within a bucket."""
    with ExitStack() as files:
        writers = [files.enter_context(pa.ipc.new_stream(f"{stem}-{n}", _VERDICTS)) for n in range(buckets)]
        for verdicts in read_blocks(scores, _VERDICTS.names, _ROWS_AT_ONCE):
            places = np.fromiter(map(hash, verdicts["id"].to_pylist()), np.int64) % buckets
            for number, writer in enumerate(writers):
                writer.write_table(verdicts.filter(places == number))
    for number in range(buckets):
        with pa.OSFile(f"{stem}-{number}") as file:
            verdicts = pa.ipc.open_stream(file).read_pandas().fillna("(no score)")
        yield verdicts.assign(repeat=verdicts.groupby("id", sort=False).cumcount())
