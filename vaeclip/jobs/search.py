"""`vaeclip search`: a store and one image, text or post -> the posts that are most like it."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip import storage
from vaeclip.copies.items import Items, Layout
from vaeclip.copies.matching import Matches
from vaeclip.copies.relations import KINDS
from vaeclip.copies.search import TEXT, Found, Scan, judge_candidates, query_of
from vaeclip.corpus.times import parse_times, time_column
from vaeclip.errors import VaeclipError
from vaeclip.features.sentences import kept_sentence_group
from vaeclip.jobs.add_columns import say_how_to_keep
from vaeclip.jobs.settings import SearchSettings
from vaeclip.runtime import console
from vaeclip.runtime.placement import Step, place
from vaeclip.runtime.pools import Pool, in_bundles, map_tasks
from vaeclip.store.column_groups import with_group_columns
from vaeclip.store.columns import first_values
from vaeclip.store.reader import Store
from vaeclip.store.writer import writing

if TYPE_CHECKING:
    import pandas as pd

    from vaeclip.features.in_memory import InMemoryEncoder

_PRINTED_CHARACTERS = 90


def search(store: storage.PathLike, out: storage.PathLike | None = None, **settings: Any) -> "pd.DataFrame":
    """The posts of `store` that are most like one `image`, `text` or `id`. With `out`, it also writes a page."""
    chosen, opened = SearchSettings.of(settings), Store(store)
    chosen.check_query()
    layout = _layout(opened, chosen)
    post = _stored_post(opened, layout, chosen.id) if chosen.id else _encoded_post(opened, layout, chosen)
    query = query_of(opened, post, post["key"][0].as_py())

    scan = Scan(query, layout, len(opened.parts), chosen.top, by_time=chosen.earliest)
    found = _scan_store(opened, scan, chosen)
    asked = Items(post, layout if chosen.id else replace(layout, time_column=None))
    items, rows, matches = judge_candidates(opened, layout, asked, query, found)
    if unreadable := matches.unreadable.sum():
        console.warn(f"{unreadable:,} pictures could not be read from {layout.root}, so they are not confirmed.")
    matches = _earliest_first(matches, items, chosen.top) if chosen.earliest else matches
    matches = matches.take(np.arange(min(chosen.top, len(matches.items))))

    results = _as_table(matches, items)
    _show(results, layout.time_column)
    if out:
        _write_page(storage.absolute(out), opened, post, results, rows[matches.items], layout, chosen)
    return results.to_pandas()


def _layout(store: Store, settings: SearchSettings) -> Layout:
    dated = store.column(settings.time_column) if settings.time_column else time_column(store.manifest.carried)
    if settings.earliest and not dated:
        raise VaeclipError(f"--earliest needs times. Name the --time-column among {store.manifest.carried[:30]}.")
    sentences = None if settings.image else kept_sentence_group(store, settings.text_encoder)
    if not settings.image and not sentences:
        say_how_to_keep(store, "so paraphrases and translations may be missed")
    return Layout(
        root=store.manifest.root,
        image_width=store.width,
        sentences=sentences,
        time_column=dated,
        other_columns=store.manifest.carried,
    )


def _stored_post(store: Store, layout: Layout, name: str) -> pa.Table:
    """The first post with this id."""
    start = 0
    for part in store.scan(["id"]):
        if (position := pc.index(part["id"], name).as_py()) >= 0:
            return store.rows_at(np.array([start + position]), [*layout.columns, TEXT], layout.groups)
        start += len(part)
    raise VaeclipError(f"{store.url} has no post with the id {name!r}. Its ids are like {part['id'][0].as_py()!r}.")


def _encoded_post(store: Store, layout: Layout, settings: SearchSettings) -> pa.Table:
    image = storage.absolute(settings.image) if settings.image else None
    if image and (storage.info(image) or {}).get("type") != "file":
        raise VaeclipError(f"--image {image} is not a file.")
    encode = _encoder(settings.encoder or store.encoder.name, store.encoder.weights, store.manifest.precision[0])
    (post,) = encode([(settings.text, image)])
    if not post["text_hash"][0].is_valid and not post["image_embedding"][0].is_valid:
        raise VaeclipError(f"There is nothing to search for: the query's status is {post['status'][0]}.")
    for name in ("id", "key", "label"):
        post = post.append_column(name, pa.nulls(1, pa.string()))
    post = post.append_column("images", pa.array([[image] if image else []], pa.list_(pa.string())))
    return with_group_columns(post, layout.groups)


@functools.lru_cache(1)
def _encoder(name: str, weights: str, precision: str) -> "InMemoryEncoder":
    """It is kept for a program's next query."""
    from vaeclip.features.in_memory import InMemoryEncoder

    return InMemoryEncoder(name, weights, precision)


def _scan_store(store: Store, scan: Scan, settings: SearchSettings) -> Found:
    placement = place(Step.SEARCH, store.rows, settings, out=None, inputs=[store.url])
    starts = np.cumsum([0, *(part.rows for part in store.manifest.parts)]).tolist()
    bundles = in_bundles(list(zip(starts, map(store.reader, store.parts))), placement)
    found: list[Found] = []
    for more in map_tasks(bundles, Pool(lambda: scan, size=settings.workers), placement=placement):
        found = [Found.merge([*found, more], scan.most)]
    return found[0]


def _earliest_first(matches: Matches, items: Items, top: int) -> Matches:
    """The confirmed copies, or failing those the best posts. Posts without a time come last."""
    matches = matches.take(matches.confirmed if matches.confirmed.any() else np.arange(len(matches.items)) < top)
    cells = items.table[items.layout.time_column].take(matches.items)
    times = parse_times(cells)
    if unclear := cells.filter(np.isnan(times)).drop_null().to_pylist():
        raise VaeclipError(
            f"The column {items.layout.time_column!r} holds {unclear[0]!r}, which is not a time or could be either of "
            "two. --earliest needs times such as 2020-03-04 12:00, 4 March 2020 or Unix time."
        )
    return matches.take(np.argsort(times, stable=True))


def _as_table(matches: Matches, items: Items) -> pa.Table:
    posts = items.table.take(matches.items)
    columns = {
        "id": posts["id"],
        "key": posts["key"],
        "rank": np.arange(1, len(posts) + 1),
        "kind": pa.array(KINDS).take(matches.relations),
        "match_score": matches.scores,
        "confirmed": matches.confirmed,
        "label": posts["label"],
        "text": posts["text"],
        "image": first_values(posts["images"]),
    }
    for name in items.layout.other_columns:
        columns[f"source_{name}" if name in columns else name] = posts[name]
    return pa.table(columns)


def _show(results: pa.Table, dated: str | None) -> None:
    if not len(results):
        console.say("No post is like it.")
    for post in results.to_pylist():
        facts = [post["id"], describe_match(post), post["label"], post.get(dated or "")]
        console.say(f"{post['rank']:>2}. " + " · ".join(filter(None, facts)))
        if text := " ".join((post["text"] or "").split()):
            console.say(f"    {text[:_PRINTED_CHARACTERS]}{'…' if len(text) > _PRINTED_CHARACTERS else ''}")


def describe_match(post: dict[str, Any]) -> str:
    if post["confirmed"]:
        return f"same {post['kind']} (confirmed)"
    return f"related {'image' if post['kind'] == 'image' else 'text'}"


def _write_page(
    out: str,
    store: Store,
    query: pa.Table,
    results: pa.Table,
    rows: np.ndarray,
    layout: Layout,
    settings: SearchSettings,
) -> None:
    from vaeclip.evaluation.pages import example_posts, render, with_thumbnails

    posts = [
        example
        | {name: post[name] for name in ("rank", "label", "confirmed")}
        | {"match": describe_match(post), "time": post.get(layout.time_column or "")}
        for example, post in zip(example_posts(store, rows), results.to_pylist())
    ]
    (asked,) = with_thumbnails(store, query, is_trusted=not settings.id)
    with writing(
        out,
        "search",
        {"store": store.url},
        settings.overwrite,
        [store.url, settings.image and storage.absolute(settings.image)],
    ) as writer:
        page = render(
            "vaeclip.review",
            "search.html",
            query=asked,
            posts=posts,
            total=store.rows,
            earliest=settings.earliest,
            plots=None,
            examples={},
        )
        storage.write(f"{writer.draft}/report.html", page)
        writer.publish()
    console.say(f"Page: {out}/report.html")
