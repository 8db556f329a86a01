"""Search a store for one query. A scan finds candidates, and they are judged as known items would be."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.copies.items import IMAGE, Items, Layout
from vaeclip.copies.matching import Judge, Matches
from vaeclip.copies.relations import Relation
from vaeclip.copies.vectors import as_float32
from vaeclip.copies.whitening import Whitening
from vaeclip.copies.wording import count_wording
from vaeclip.corpus.times import parse_times
from vaeclip.features.sentences import MEANING, without_links
from vaeclip.store.column_groups import PartReader
from vaeclip.store.columns import embedding_matrix, present
from vaeclip.store.reader import Store
from vaeclip.threads import cores, map_on_cores

TEXT = "text_embedding"
PICTURE = "picture"  # the cue of how well a post's picture shows the query's text
WHITENED = "whitened"  # the cue that finds the query's picture inside screenshots and memes
_PARTS_TO_WHITEN_BY = 4
_FEWEST_CANDIDATES = 30  # by each cue
_TYPICAL_TEXTS = 5000
# For --earliest, posts that are this near are candidates in the order of their times, however many are nearer.
_NEAR_COSINES = (0.6, 0.75, 0.9)
_RANK_OFFSET = 2  # of reciprocal rank fusion


class Cue(NamedTuple):
    column: str  # of the store
    vector: np.ndarray  # of the query


@dataclass(frozen=True, kw_only=True)
class Query:
    cues: dict[str, Cue]
    text: str | None
    image_hashes: list[str]
    key: str | None  # if it is a post of the store, which is not to find itself


class Found(NamedTuple):
    """What a scan has kept so far."""

    candidates: pa.Table  # `row` in the store, `cue`, and `order`: the lower, the better
    typical_texts: list[str]

    @classmethod
    def merge(cls, several: list["Found"], most: int) -> "Found":
        table = pa.concat_tables(each.candidates for each in several).sort_by(
            [("order", "ascending"), ("row", "ascending")]
        )
        best = [table.filter(pc.equal(table["cue"], cue))[:most] for cue in pc.unique(table["cue"])]
        texts = [text for each in several for text in each.typical_texts]
        return cls(pa.concat_tables([table[:0], *best]).combine_chunks(), texts)


class Scan:
    """Takes parts of a store, each with the number of its first row."""

    def __init__(self, query: Query, layout: Layout, parts: int, top: int, by_time: bool) -> None:
        self.query, self.groups = query, layout.groups
        self.time_column = layout.time_column if by_time else None
        self.most, self.texts_a_part = max(_FEWEST_CANDIDATES, 2 * top), math.ceil(_TYPICAL_TEXTS / parts)

    def __call__(self, parts: list[tuple[int, PartReader]]) -> Found:
        return Found.merge(map_on_cores(self._scan, parts), self.most)

    def _scan(self, part: tuple[int, PartReader]) -> Found:
        (start, reader), query = part, self.query
        columns = ["text", "image_hashes", *(cue.column for cue in query.cues.values())]
        posts = reader.read([*columns, *filter(None, [self.time_column])], self.groups)
        nearness = {name: _cosines(posts[cue.column], cue.vector) for name, cue in query.cues.items()}
        if query.text:  # a shorter text that contains the query is nearer to it
            has_it = pc.match_substring(posts["text"], query.text, ignore_case=True).fill_null(False).to_numpy()
            lengths = pc.binary_length(posts["text"]).fill_null(1).to_numpy()
            nearness["phrase"] = np.where(has_it, 1 + 1 / lengths, np.nan)
        if query.image_hashes:  # it may be one of a post's several images, and then their embedding is not near
            is_same = pc.is_in(pc.list_flatten(posts["image_hashes"]), pa.array(query.image_hashes))
            has_it = np.isin(np.arange(len(posts)), pc.list_parent_indices(posts["image_hashes"]).filter(is_same))
            nearness["file"] = np.where(has_it, 1.0, np.nan)

        orders = {name: -values for name, values in nearness.items()}
        if self.time_column:
            orders |= _by_time(nearness, posts[self.time_column])
        best = {name: np.argsort(order, stable=True)[: self.most] for name, order in orders.items()}
        rows = np.concatenate([np.zeros(0, np.int64), *best.values()])
        cues = pa.array([name for name, some in best.items() for _ in some], pa.string())
        order = np.concatenate([np.zeros(0), *(orders[name][some] for name, some in best.items())])
        candidates = pa.table({"row": start + rows, "cue": cues, "order": order}).filter(~np.isnan(order))
        return Found(candidates, list(map(without_links, posts["text"][: self.texts_a_part].to_pylist())))


def _cosines(column: pa.ChunkedArray, vector: np.ndarray) -> np.ndarray:
    cosines = np.full(len(column), np.nan)
    cosines[present(column)] = as_float32(pc.list_flatten(column).to_numpy().reshape(-1, len(vector))) @ vector
    return cosines


def _by_time(nearness: dict[str, np.ndarray], cells: pa.ChunkedArray) -> dict[str, np.ndarray]:
    """Look-alikes may be older than any copy, so there is one list for each degree of nearness."""
    telling = [values for name, values in nearness.items() if name not in (PICTURE, TEXT, WHITENED)]
    nearest = np.fmax.reduce([np.zeros(len(cells)), *telling])
    rows, times = np.flatnonzero(nearest >= min(_NEAR_COSINES)), np.full(len(cells), np.nan)
    if len(rows):
        times[rows] = parse_times(cells.take(rows))
    return {f"earliest over {least}": np.where(nearest >= least, times, np.nan) for least in _NEAR_COSINES}


def judge_candidates(
    store: Store, layout: Layout, post: Items, query: Query, found: Found
) -> tuple[Items, np.ndarray, Matches]:
    """The candidates, their rows in the store, and their matches with the query's `post`, best first."""
    rows = np.unique(found.candidates["row"].to_numpy()) if len(found.candidates) else np.zeros(1, np.int64)
    items = Items(store.rows_at(rows, layout.columns, layout.groups), layout)
    judge = Judge(items, len(items), count_wording(found.typical_texts))
    everything = np.zeros(len(items), np.int64), np.arange(len(items))
    matches = judge(judge.prepare(post), [everything], cores())

    # Posts that are no copies come in the order of their texts and of their pictures, taken in turns.
    by_text = np.where(matches.relations == Relation.CLAIM, matches.scores, np.nan)
    if query.text:
        has_phrase = pc.match_substring(items.table["text"], query.text, ignore_case=True).fill_null(False).to_numpy()
        by_text = np.where(has_phrase, 1 + matches.scores, by_text)
    by_picture = np.full(len(items), np.nan)
    if cue := query.cues.get(IMAGE) or query.cues.get(PICTURE):
        by_picture = np.where(items.has_vector[IMAGE], items.vectors[IMAGE] @ cue.vector, np.nan)
    by_text, by_picture = (
        _reciprocal_ranks(np.where(matches.confirmed, np.nan, each)) for each in (by_text, by_picture)
    )
    suggested = np.where(by_picture > by_text, Relation.IMAGE, Relation.CLAIM)
    matches = matches._replace(
        scores=np.where(matches.confirmed, matches.scores, (by_text + by_picture) / 2).astype(np.float32),
        relations=np.where(matches.confirmed, matches.relations, suggested),
    )
    is_other_post = np.array(items.table["key"].to_pylist()) != query.key
    matches = matches.take(is_other_post & (matches.scores > 0))
    return items, rows, matches.take(np.argsort(-matches.scores, stable=True))


def _reciprocal_ranks(values: np.ndarray) -> np.ndarray:
    """1/2 for the highest, then 1/3 and so on, and 0 for NaN."""
    ranks = np.argsort(np.argsort(-values, stable=True))
    return np.where(np.isnan(values), 0, 1 / (_RANK_OFFSET + ranks))


def query_of(store: Store, post: pa.Table, key: str | None) -> Query:
    """From one row like a store's. A text is sought among pictures only if it comes with no picture of its own."""
    row = post.to_pylist()[0]
    vectors = {name: np.array(row[name], np.float32) for name in (IMAGE, TEXT, MEANING) if row.get(name)}
    cues = {name: Cue(name, vector) for name, vector in vectors.items() if name != TEXT or MEANING not in vectors}
    if IMAGE in vectors:
        cues[WHITENED] = Cue(IMAGE, _whitening_of(store).for_plain_vectors(vectors[IMAGE]))
    elif TEXT in vectors:
        cues[PICTURE] = Cue(IMAGE, vectors[TEXT])
    return Query(cues=cues, text=row["text"] if row["text_hash"] else None, image_hashes=row["image_hashes"], key=key)


def _whitening_of(store: Store) -> Whitening:
    """From the distinct images of a few parts, spread over the store."""
    parts = store.parts[:: math.ceil(len(store.parts) / _PARTS_TO_WHITEN_BY)]
    column = pa.concat_tables(store.read(part, [IMAGE]) for part in parts)[IMAGE]
    vectors = as_float32(embedding_matrix(column, store.width)[present(column)])
    return Whitening(vectors, np.unique(vectors[:, :8], axis=0, return_index=True)[1])
