"""The posts of a store that a model may be evaluated on: those that it neither trained nor validated on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.copies.duplicates import duplicate_groups, near_copies
from vaeclip.copies.identity import row_identity
from vaeclip.detector.card import POSTS, SavedModel
from vaeclip.detector.known import is_remembered
from vaeclip.errors import VaeclipError
from vaeclip.features.fingerprints import FINGERPRINT_COLUMNS, has_image, has_text, load_fingerprints
from vaeclip.store.column_groups import ColumnGroup, PartReader
from vaeclip.store.columns import count_values
from vaeclip.store.parts import read_table
from vaeclip.store.reader import Store
from vaeclip.threads import map_on_cores

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class UnseenPosts:
    """Each array and table but `training_posts` has one entry a post."""

    store: Store
    rows: np.ndarray  # positions in the store
    fingerprints: pa.Table
    groups: np.ndarray  # of duplicates
    has_copy_in_train: np.ndarray
    training_posts: pa.Table  # what the model keeps of them
    metrics: dict[str, Any]  # how these posts were chosen, for metrics.json

    def compute(
        self, function: Callable[[pa.Table], Arrays], columns: list[str], groups: Sequence[ColumnGroup]
    ) -> Arrays:
        """Apply `function` to the posts of each part, and join the arrays that it gives."""
        # They are filled in place. Small arrays that were kept to be joined would fragment the heap.
        joined: Arrays = {}

        def fill(task: tuple[int, tuple[PartReader, np.ndarray]]) -> None:
            start, (reader, positions) = task
            for name, values in function(reader.read(columns, groups, positions)).items():
                if name not in joined:  # another thread may be here too, so the first array must win
                    joined.setdefault(name, np.empty((len(self.rows), *values.shape[1:]), values.dtype))
                joined[name][start : start + len(positions)] = values

        located = self.store.locate(self.rows)
        starts = np.cumsum([0, *(len(positions) for _, positions in located)])
        map_on_cores(fill, zip(starts, located))
        return joined


def find_unseen(store: Store, rows: np.ndarray, model: SavedModel, rival: SavedModel | None) -> UnseenPosts:
    """Those of `rows` that the model can score, and that neither it nor its rival was trained on."""
    posts = load_fingerprints(store, rows, ["key", "group", "wording_hash"])
    is_pair, has_either = has_image(posts) & has_text(posts), has_image(posts) | has_text(posts)
    usable = is_pair if model.card.is_matcher_only else has_either
    selected = read_table(model.output, POSTS)
    trained_on = _was_trained_on(posts, selected)
    if rival:
        trained_on |= _was_trained_on(posts, read_table(rival.output, POSTS, ["key", "post", "side"]))
    kept = usable & ~trained_on
    if not kept.any():
        raise VaeclipError(
            f"Nothing is left to evaluate: {trained_on.sum():,} posts were used in training, "
            f"and {(~usable).sum():,} are empty."
        )

    posts = posts.filter(kept)
    training_posts = selected.filter(pc.equal(selected["side"], "train"))
    groups = duplicate_groups(posts, posts["group"])
    copied = near_copies(posts.select(FINGERPRINT_COLUMNS).drop_columns("missing_images"), training_posts)
    copied["any"] = copied["image"] | copied["text"]
    for each in filter(None, (model, rival)):  # a model also remembers validation posts, and missing images' names
        copied["any"] |= is_remembered(each, posts)
    metrics = {
        "n": len(posts),
        "split": {"protocol": model.card.protocol, "posts": dict(count_values(selected["side"]))},
        "left_out": {"trained_on": int((usable & trained_on).sum()), "nothing_usable": int((~usable).sum())},
        "leakage": {name: float(flags.mean()) for name, flags in copied.items()},
    }
    return UnseenPosts(
        store=store,
        rows=rows[kept],
        fingerprints=posts,
        groups=groups,
        has_copy_in_train=copied["any"],
        training_posts=training_posts,
        metrics=metrics,
    )


def _was_trained_on(posts: pa.Table, selected: pa.Table) -> np.ndarray:
    """Whether a model trained or validated on each post, under whatever id. `selected` is its posts.parquet.

    The model's own test posts never count, even where its split put a copy in train: that is leakage, and reported.
    """

    def among(values: pa.ChunkedArray, others: pa.ChunkedArray) -> np.ndarray:
        return pc.is_in(values, others.combine_chunks()).to_numpy(zero_copy_only=False)

    in_test = pc.equal(selected["side"], "test")
    has_seen_content = among(posts["post"], selected["post"].filter(pc.invert(in_test)))
    is_own_test_post = among(row_identity(posts), row_identity(selected).filter(in_test))
    return has_seen_content & ~is_own_test_post
