"""Which column of a label table holds the posts' ids.

Labelling tools number their tasks in a column called `id`, and such numbers match posts by accident.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.corpus.columns import find_column, plain
from vaeclip.corpus.label_tables import ID_FLAG, LabelTable
from vaeclip.errors import VaeclipError
from vaeclip.store.columns import text_hash
from vaeclip.store.parts import read_blocks
from vaeclip.store.reader import Store

_ROWS_AT_ONCE = 200_000


@dataclass
class _Join:
    """One way to match the table's rows with posts: a column of the table against a column of the store."""

    column: str
    store_column: str
    values: list[str | None]  # the table's
    posts: dict[str, list[tuple[str, str | None]]] = field(default_factory=dict)  # a value -> its posts' ids and texts
    agreement: int = 0  # rows whose text is their post's, less those whose text is only other posts'

    def ids(self) -> list[str | None]:
        """The id of each row's post, or None if it has none."""
        return [self.posts[value][0][0] if value in self.posts else None for value in self.values]


def post_ids(table: LabelTable, store: Store, named: bool) -> tuple[list[str | None], str | None]:
    """The post id of each row, and a note on the choice if there was one. `named` means the user gave the column."""
    joins = [_Join(column, "id", values) for column, values in table.ids.items()]
    for column, values in table.ids.items():  # the corpus may have had this column beside the one taken for its ids
        joins += [_Join(column, carried, values) for carried in find_column(store.manifest.carried, column)[:1]]
    if len(joins) == 1 and (named or not table.texts):
        return joins[0].values, None

    _look_up(joins, table.texts or [], store)
    # The corpus's own header stays in the running even if it matches nothing: the table may be for other posts.
    possible = [join for join in joins if _identifies_posts(join) or _has_own_header(join, store)]
    if not possible:
        return joins[0].values, None
    chosen = _choose(possible, store, named)
    if chosen is None:
        raise _ambiguous(table, possible)
    ids = chosen.values
    if chosen.store_column != "id":  # an unmatched value is still reported, under a name that no post has
        ids = [found or f"{chosen.column} {value}" for found, value in zip(chosen.ids(), chosen.values)]
    return ids, f"Labels: the posts' ids are taken from the column {chosen.column!r}." if len(possible) > 1 else None


def _look_up(joins: list[_Join], texts: list[str | None], store: Store) -> None:
    """Fill in each join's posts and agreement, in one pass over the store."""
    hashes = [text_hash(text) for text in texts]
    wanted_hashes, known_hashes = pa.array(hashes, pa.string()), set()
    wanted = [pa.array(join.values, pa.string()).drop_null() for join in joins]
    found: list[dict[str, list[tuple[str, str | None]]]] = [defaultdict(list) for _ in joins]
    for posts in read_blocks(
        store.output, list({"id", "text_hash", *(join.store_column for join in joins)}), _ROWS_AT_ONCE
    ):
        known_hashes.update(posts["text_hash"].filter(pc.is_in(posts["text_hash"], wanted_hashes)).to_pylist())
        for join, values, matches in zip(joins, wanted, found):
            for post in posts.filter(pc.is_in(posts[join.store_column], values)).to_pylist():
                matches[post[join.store_column]].append((post["id"], post["text_hash"]))
    for join, matches in zip(joins, found):
        join.posts = dict(matches)
        for value, text in zip(join.values, hashes):
            if text and text in known_hashes and value in join.posts:
                join.agreement += 1 if any(text == theirs for _, theirs in join.posts[value]) else -1


def _identifies_posts(join: _Join) -> bool:
    """A carried column such as `uid` may name an author, who has many posts."""
    return bool(join.posts) and all(len({name for name, _ in posts}) == 1 for posts in join.posts.values())


def _choose(joins: list[_Join], store: Store, named: bool) -> _Join | None:
    """The join that the texts confirm. Failing that, the one whose column has the same name on both sides."""
    best = max(join.agreement for join in joins)
    if best < 0 and not named:
        return None
    leading = [join for join in joins if join.agreement == best]
    if _label_alike(leading):
        return leading[0]
    one_column = len({join.column for join in leading}) == 1
    namesakes = [join for join in leading if _has_own_header(join, store) or (one_column and join.store_column != "id")]
    return namesakes[0] if len(namesakes) == 1 else None


def _has_own_header(join: _Join, store: Store) -> bool:
    """Whether the column is named as the corpus named its ids. Every tool has an `id`, so that is no sign."""
    return join.store_column == "id" and plain(join.column) in {plain(name) for name in store.headers("id")} - {"id"}


def _label_alike(joins: list[_Join]) -> bool:
    return all(join.ids() == joins[0].ids() for join in joins[1:])


def _ambiguous(table: LabelTable, joins: list[_Join]) -> VaeclipError:
    columns = list(dict.fromkeys(join.column for join in joins))
    cause = (
        f"By {' or '.join(map(repr, columns))}, most of its texts belong to other posts"
        if all(join.agreement < 0 for join in joins)
        else f"The columns {columns} all match posts, but different ones"
    )
    return VaeclipError(f"Cannot tell which posts {table.url} labels. {cause}. Name the posts' ids with {ID_FLAG}.")
