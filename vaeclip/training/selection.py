"""Which posts of a store a job trains on: their labels, duplicate groups and splits. It holds no embeddings."""

import hashlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip import hashing
from vaeclip.copies.duplicates import components, duplicate_groups
from vaeclip.copies.identity import image_ids, text_ids
from vaeclip.copies.links import same_value
from vaeclip.copies.settings import SplitSettings
from vaeclip.copies.splits import (
    SHARES,
    SPLITS,
    TRAIN,
    assign_groups,
    by_time,
    check_split,
    complete_split,
    times_to_split_by,
)
from vaeclip.corpus.labels import describe_classes, order_classes, refuse_small_classes
from vaeclip.errors import VaeclipError
from vaeclip.features.fingerprints import has_image, has_text, load_fingerprints
from vaeclip.store.columns import present
from vaeclip.store.labelled import find_labelled
from vaeclip.store.reader import Store

_OWN_SPLIT = "corpus's own split"


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Each array has one entry a selected post. A corpus of unlabelled pairs has no classes, and labels of 0."""

    store: Store
    rows: np.ndarray  # positions in the store
    classes: list[str]  # the real class first
    labels: np.ndarray
    splits: np.ndarray  # TRAIN, VAL or TEST
    groups: np.ndarray  # kept whole by the split, and so by folds
    duplicates: np.ndarray  # groups of copies and near-copies
    ids: dict[str, np.ndarray]  # by modality: equal for equal images or texts, and -1 for none
    protocol: str  # how the split was made, in words

    @property
    def digest(self) -> str:
        """Changes with the posts, their labels or their split."""
        content = hashlib.sha256(np.stack([self.rows, self.labels, self.splits, self.groups]).tobytes()).hexdigest()
        return hashing.digest(self.store.digest, self.classes, content)

    def prior(self) -> np.ndarray:
        """The share of each class in train."""
        counts = np.bincount(self.labels[self.splits == TRAIN], minlength=len(self.classes)).clip(1)
        return counts / counts.sum()

    def summary(self) -> str:
        sizes = ", ".join(f"{(self.splits == split).sum():,} {name}" for split, name in enumerate(SPLITS))
        return f"Using the {self.protocol}: {sizes}." + (f" {describe_classes(self.classes)}" if self.classes else "")

    def take(self, kept: np.ndarray) -> "Selection":
        return replace(
            self,
            rows=self.rows[kept],
            labels=self.labels[kept],
            splits=self.splits[kept],
            groups=self.groups[kept],
            duplicates=self.duplicates[kept],
            ids={modality: ids[kept] for modality, ids in self.ids.items()},
        )


class Selected(NamedTuple):
    selection: Selection
    posts: pa.Table  # what a model keeps of them, as posts.parquet
    notes: list[str]  # for the user


class _Split(NamedTuple):
    splits: np.ndarray
    groups: np.ndarray
    protocol: str


def select(store: Store, settings: SplitSettings, pairs_only: bool = False) -> Selected:
    """The labelled posts. If there are none, or with `pairs_only`, every post that has an image and a text."""
    column = _split_column(store, settings)
    labelled = find_labelled(store, settings)
    classes = order_classes(labelled.labels, settings.real_label, labelled.headers) if labelled.labels else []
    takes_pairs = pairs_only or not classes

    rows = np.arange(store.rows) if takes_pairs else labelled.rows
    labels = np.zeros(len(rows), dtype=np.int64)
    labels[np.searchsorted(rows, labelled.rows)] = labelled.class_numbers(classes)
    posts = load_fingerprints(store, rows, ["key", "id", "split", "group", "text", "text_bits", "wording_hash"])
    usable = has_image(posts) & has_text(posts) if takes_pairs else has_image(posts) | has_text(posts)
    if not usable.any():
        raise VaeclipError(
            f"{store.url} has nothing to train on: no labelled posts and no image-text pairs. See --labels."
        )
    posts, rows, labels = posts.filter(usable), rows[usable], labels[usable]
    if not takes_pairs:
        refuse_small_classes(dict(zip(classes, np.bincount(labels, minlength=len(classes)).tolist())))

    # The paper's random split measures memory, so there every post stands alone.
    duplicates = np.arange(len(posts)) if settings.split == "random" else duplicate_groups(posts)
    split_by = store.rows_at(rows, [column]) if column else None
    splits, groups, protocol = _split(posts, labels, duplicates, split_by, settings)
    notes = labelled.notes
    if protocol == _OWN_SPLIT:
        notes = notes + _unused_label_notes(posts, from_table=np.isin(rows, labelled.rows[labelled.from_table]))
    if not pairs_only:
        try:
            check_split(splits, labels, classes, protocol, drawn=protocol != _OWN_SPLIT)
        except VaeclipError as error:
            raise VaeclipError(" ".join([str(error), *notes])) from None

    selection = Selection(
        store=store,
        rows=rows,
        classes=classes,
        labels=labels,
        splits=splits,
        groups=groups,
        duplicates=duplicates,
        ids={"image": image_ids(posts), "text": text_ids(posts)},
        protocol=protocol,
    )
    posts = posts.drop_columns(["split", "group"])
    label_names = pa.array(classes).take(labels) if classes else pa.nulls(len(posts), pa.string())
    posts = posts.append_column("label", label_names)
    return Selected(selection, posts.append_column("side", pa.array(SPLITS).take(splits)), notes)


def _split_column(store: Store, settings: SplitSettings) -> str | None:
    if settings.split == "time" and not settings.split_by:
        raise VaeclipError("--split time needs the column of times: add --split-by COLUMN.")
    if settings.split == "random" and settings.split_by:
        raise VaeclipError("--split random cannot keep a column's values on one side. Drop it or --split-by.")
    return store.column(settings.split_by) if settings.split_by else None


def _unused_label_notes(posts: pa.Table, from_table: np.ndarray) -> list[str]:
    """A reviewer who labels posts expects the model to learn from them."""
    in_test = pc.equal(posts["split"], "test").fill_null(False).to_numpy(zero_copy_only=False)
    count = (from_table & in_test).sum()
    if not count:
        return []
    return [
        f"Labels: {count:,} of the {from_table.sum():,} posts that the table labels are on the corpus's test side, so "
        "they train nothing. To learn from them, draw a new split with --split grouped."
    ]


def _split(
    posts: pa.Table, labels: np.ndarray, duplicates: np.ndarray, split_by: pa.Table | None, settings: SplitSettings
) -> _Split:
    """`split_by` holds the one column that the user named, if any."""

    def drawn(groups: np.ndarray, protocol: str) -> _Split:
        return _Split(assign_groups(groups, labels, SHARES, settings.seed), groups, protocol)

    if settings.split == "random":
        return drawn(duplicates, "random split")
    groups = duplicate_groups(posts, posts["group"]) if present(posts["group"]).any() else duplicates
    if split_by is not None:
        name, values = split_by.column_names[0], split_by.column(0)
        if settings.split == "time":
            return _Split(by_time(times_to_split_by(values, name)), groups, f"split by time ({name})")
        if not present(values).any():
            raise VaeclipError(f"Cannot split by {name!r}: it is blank in every post.")
        return drawn(_groups_by_value(posts, values, groups), f"split by {name}")
    own = pc.index_in(posts["split"], pa.array(SPLITS)).fill_null(-1).to_numpy().astype(np.int64)
    if settings.split == "grouped" or (own < 0).all():
        return drawn(groups, "split by duplicate groups")
    return _Split(complete_split(own, groups, labels, settings.seed), groups, _OWN_SPLIT)


def _groups_by_value(posts: pa.Table, values: pa.ChunkedArray, duplicate_groups: np.ndarray) -> np.ndarray:
    """Posts with one value share a group. Those without a value keep their duplicate groups.

    Exact copies tie values together. Mere near-copies do not, because a few of them would chain all events into one.
    """
    groups_of_blanks = pa.chunked_array([pa.array(duplicate_groups, mask=present(values))])
    columns = [values, posts["group"], posts["image_hashes"], posts["text_hash"], groups_of_blanks]
    return components(len(posts), map(same_value, columns))
