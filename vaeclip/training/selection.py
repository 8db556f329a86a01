"""Which posts of a store a job trains on: their labels, duplicate groups and sides. Holds no embeddings."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip import storage
from vaeclip.copies import splits
from vaeclip.copies.duplicates import components, duplicate_groups, same_value
from vaeclip.copies.fingerprints import codes, describe, has_image, has_text, image_ids
from vaeclip.corpus.labels import describe_classes, order_classes, refuse_small_classes
from vaeclip.errors import VaeclipError
from vaeclip.settings import SplitSettings
from vaeclip.store.labelled import find_labelled
from vaeclip.store.parts import Store, present


@dataclass(frozen=True)
class Selection:
    """Each array has one entry a selected post. A corpus of unlabelled pairs has no classes, and labels of 0."""

    store: Store
    rows: np.ndarray  # positions in the store
    classes: list[str]  # the real class first
    labels: np.ndarray
    splits: np.ndarray
    groups: np.ndarray  # kept whole by the split, and so by folds
    duplicates: np.ndarray  # groups of copies and near-copies
    image_ids: np.ndarray  # equal for equal images; -1 for none
    text_ids: np.ndarray
    protocol: str

    @property
    def key(self) -> str:
        content = hashlib.sha256(np.stack([self.rows, self.labels, self.splits, self.groups]).tobytes()).hexdigest()
        return storage.digest(self.store.fingerprint, self.classes, content)

    def summary(self) -> str:
        sides = ", ".join(f"{(self.splits == side).sum():,} {name}" for side, name in enumerate(splits.SPLITS))
        return f"Using the {self.protocol}: {sides}." + (f" {describe_classes(self.classes)}" if self.classes else "")

    def take(self, kept: np.ndarray) -> "Selection":
        arrays: dict[str, Any] = {
            name: value[kept] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)


def select(store: Store, settings: SplitSettings, pairs_only: bool = False) -> tuple[Selection, pa.Table, list[str]]:
    """The selection; its posts' fingerprints, ids, labels and sides; and notes for the user."""
    column = store.column(settings.split_by) if settings.split_by else None
    if settings.split == "time" and not column:
        raise VaeclipError("--split time needs the column of times: add --split-by COLUMN.")
    if settings.split == "random" and column:
        raise VaeclipError("--split random cannot keep a column's values on one side. Drop it or --split-by.")
    labelled = find_labelled(store, settings)
    classes = order_classes(labelled.labels, settings.real_label, labelled.headers) if labelled.labels else []
    number = {name: position for position, name in enumerate(classes)}
    rows, labels = labelled.rows, np.array([number[label] for label in labelled.labels], dtype=np.int64)
    if pairs_only or not classes:
        rows, labels = np.arange(store.rows), np.zeros(store.rows, dtype=np.int64)
        labels[labelled.rows] = [number[label] for label in labelled.labels]

    posts = describe(store, rows, ["key", "id", "split", "group", *filter(None, [column])], to_show=True)
    usable = has_image(posts) | has_text(posts) if classes and not pairs_only else has_image(posts) & has_text(posts)
    if not usable.any():
        raise VaeclipError(
            f"{store.url} has nothing to train on: no labelled posts and no image-text pairs. See --labels."
        )
    posts, rows, labels = posts.filter(usable), rows[usable], labels[usable]
    if classes and not pairs_only:
        refuse_small_classes(dict(zip(classes, np.bincount(labels, minlength=len(classes)).tolist())))

    # The paper's random split measures memory, so there every post stands alone.
    duplicates = np.arange(len(posts)) if settings.split == "random" else duplicate_groups(posts)
    sides, groups, protocol = _split(posts, labels, duplicates, column, settings)
    notes = labelled.notes + _test_side_notes(posts, np.isin(rows, labelled.rows[labelled.from_table]), protocol)
    if not pairs_only:
        try:
            splits.check_split(sides, labels, classes, protocol, "own" not in protocol)
        except VaeclipError as error:
            raise VaeclipError(" ".join([str(error), *notes])) from None
    selection = Selection(
        store, rows, classes, labels, sides, groups, duplicates, image_ids(posts), codes(posts["text_hash"]), protocol
    )
    posts = posts.drop_columns(list({"split", "group", column or "group"} - {"id"}))
    posts = posts.append_column("label", (pa.array(classes) if classes else pa.nulls(1, pa.string())).take(labels))
    return selection, posts.append_column("side", pa.array(splits.SPLITS).take(sides)), notes


def _test_side_notes(posts: pa.Table, from_table: np.ndarray, protocol: str) -> list[str]:
    """A reviewer who labels posts expects the model to learn from them."""
    on_test_side = pc.equal(posts["split"], "test").fill_null(False).to_numpy(zero_copy_only=False)
    if "own" not in protocol or not (count := int((from_table & on_test_side).sum())):
        return []
    return [
        f"Labels: {count:,} of the {from_table.sum():,} posts that the table labels are on the corpus's test side, so "
        "they train nothing. To learn from them, draw a new split with --split grouped."
    ]


def _split(
    posts: pa.Table, labels: np.ndarray, duplicates: np.ndarray, column: str | None, settings: SplitSettings
) -> tuple[np.ndarray, np.ndarray, str]:
    if settings.split == "random":
        return splits.assign_groups(duplicates, labels, splits.SHARES, settings.seed), duplicates, "random split"
    groups = duplicate_groups(posts, posts["group"]) if present(posts["group"]).any() else duplicates
    if column and settings.split == "time":
        return (
            splits.by_time(splits.parse_times(posts[column].to_pylist(), column)),
            groups,
            f"split by time ({column})",
        )
    if column:
        if not present(posts[column]).any():
            raise VaeclipError(f"Cannot split by {column!r}: it is blank in every post.")
        # Copies tie values together. Mere near-copies may not, or a few would chain all events into one.
        links = [same_value(posts[name]) for name in (column, "group", "image_hashes", "text_hash")]
        blank = np.where(present(posts[column]), -1, groups)
        groups = components(len(posts), [*links, same_value(pa.chunked_array([pa.array(blank, mask=blank < 0)]))])
        return splits.assign_groups(groups, labels, splits.SHARES, settings.seed), groups, f"split by {column}"
    own = pc.index_in(posts["split"], pa.array(splits.SPLITS)).fill_null(-1).to_numpy().astype(np.int64)
    if settings.split == "grouped" or (own < 0).all():
        return splits.assign_groups(groups, labels, splits.SHARES, settings.seed), groups, "split by duplicate groups"
    return splits.complete_split(own, groups, labels, settings.seed), groups, "corpus's own split"
