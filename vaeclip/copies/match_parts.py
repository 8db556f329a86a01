"""Parts of a store to parts of matches."""

import threading
from dataclasses import dataclass
from functools import partial

import cv2
import faiss
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.copies.candidates import CandidateIndex
from vaeclip.copies.items import Items, Layout
from vaeclip.copies.matching import Earlier, Judge, Matches
from vaeclip.copies.multimap import ranks_in_runs
from vaeclip.copies.photo_checks import Check
from vaeclip.copies.relations import KINDS, RELATION_NAMES, Relation
from vaeclip.manifest import MatchesPart
from vaeclip.store.column_groups import PartReader
from vaeclip.store.columns import first_values
from vaeclip.store.derived import PartTask, summarise_matches_part
from vaeclip.store.parts import read_part
from vaeclip.store.resume import WrittenPart
from vaeclip.threads import map_on_cores

MOST_MATCHES = 5
_PATIENCE = 3


@dataclass(frozen=True, kw_only=True)
class Matching:
    """What every worker of a job is given."""

    posts: Layout
    known: Layout
    known_parts: list[PartReader]
    # The URLs of two tables with the `key` and `identity` of each known item: as they were last time, and now.
    item_lists: tuple[str, str] | None


@dataclass(frozen=True)
class MatchTask:
    part: PartTask
    earlier: str | None  # the URL of the same posts' matches with the earlier known items


class PartMatcher:
    def __init__(self, matching: Matching, threads: int) -> None:
        self.layout, self.threads = matching.posts, threads
        cv2.setNumThreads(threads)
        self.known = matching.known.read(matching.known_parts)
        pa.default_memory_pool().release_unused()
        self.judge = Judge(self.known, _PATIENCE)
        self.indexes: dict[bool, CandidateIndex] = {}  # of the new known items, and of them all
        self.lock = threading.Lock()
        if matching.item_lists:
            before, now = map(read_part, matching.item_lists)
            self.is_new = pc.invert(pc.is_in(now["identity"], before["identity"])).to_numpy()
            rows_now = pc.index_in(before["identity"], now["identity"])
            self.row_of_earlier_key = dict(zip(before["key"].to_pylist(), rows_now.to_pylist()))

    def __call__(self, tasks: list[MatchTask]) -> list[WrittenPart[MatchesPart]]:
        if not all(task.earlier for task in tasks):
            # Here all the cores can train the index. Inside a part's thread, one would.
            faiss.omp_set_num_threads(self.threads)
            self._index(only_new=False)
        threads_a_part = max(1, self.threads // len(tasks))
        return map_on_cores(partial(self._match, threads_a_part), tasks, self.threads)

    def _match(self, threads: int, task: MatchTask) -> WrittenPart[MatchesPart]:
        posts = self.layout.read([task.part.source])
        earlier = self._earlier(task.earlier, posts) if task.earlier else None
        index, prepared = self._index(only_new=earlier is not None), self.judge.prepare(posts)
        faiss.omp_set_num_threads(threads)
        matches = self.judge(prepared, index.find(prepared), threads, earlier)
        table = _as_table(matches.best_of_each_post(MOST_MATCHES, self.known.labels), posts, self.known)
        unchecked = len(np.unique(matches.posts[matches.unreadable]))
        return task.part.write(table, summarise_matches_part, unchecked=str(unchecked))

    def _index(self, only_new: bool) -> CandidateIndex:
        with self.lock:
            if only_new not in self.indexes:
                rows = np.flatnonzero(self.is_new) if only_new else np.arange(len(self.known))
                self.indexes[only_new] = CandidateIndex(self.judge, rows)
            return self.indexes[only_new]

    def _earlier(self, url: str, posts: Items) -> Earlier | None:
        """None if one of those known items has gone or changed, since any other may then take its place."""
        found = read_part(url, ["key", "known_key", "relation", "confirmed"])
        items = [self.row_of_earlier_key[key] for key in found["known_key"].to_pylist()]
        if None in items:
            return None
        relations = pc.index_in(found["relation"], pa.array(RELATION_NAMES)).to_numpy()
        is_copy = found["confirmed"].to_numpy() & (relations >= Relation.IMAGE)
        pairs = pc.index_in(found["key"], posts.table["key"]).to_numpy(), np.array(items, np.int64)
        return Earlier(pairs, np.where(is_copy, Check.COPY, Check.DIFFERENT), self.is_new)


def _as_table(matches: Matches, posts: Items, known: Items) -> pa.Table:
    def of_items(name: str) -> pa.ChunkedArray:
        return known.table[name].take(matches.items)

    columns = {
        "id": posts.table["id"].take(matches.posts),
        "key": posts.table["key"].take(matches.posts),
        "known_id": of_items("id"),
        "known_label": of_items("label"),
        "rank": pa.array(ranks_in_runs(matches.posts) + 1, pa.int32()),
        "kind": pa.array(KINDS).take(matches.relations),
        "match_score": matches.scores,
        "confirmed": matches.confirmed,
        "relation": pa.array(RELATION_NAMES).take(matches.relations),
        "known_key": of_items("key"),
        "known_text": of_items("text"),
        "known_image": first_values(of_items("images")),
    }
    for name in known.layout.other_columns:
        columns[f"known_source_{name}" if f"known_{name}".lower() in columns else f"known_{name}"] = of_items(name)
    return pa.table(columns)
