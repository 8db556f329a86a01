"""Assign whole groups of posts to train, validation and test, or to folds."""

import numpy as np
import pandas as pd
import pyarrow as pa

from vaeclip.corpus.times import parse_times
from vaeclip.errors import VaeclipError

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
SHARES = np.array([0.7, 0.1, 0.2])
_RAREST_SHARE = 0.05
_ASSIGNED_ONE_BY_ONE = 2000


def assign_groups(groups: np.ndarray, labels: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """A split for each post, so that groups stay whole and each split gets close to its share of each class."""
    groups = np.unique(groups, return_inverse=True)[1]
    counts = np.zeros((groups.max() + 1, labels.max() + 1))  # [group, class]
    np.add.at(counts, (groups, labels), 1)
    wanted = np.outer(shares / shares.sum(), counts.sum(0)) + 1e-9  # [split, class]
    assigned = np.zeros_like(wanted)
    split_of_group = np.zeros(len(counts), dtype=np.int64)

    # Large groups go first, each to the split that is emptiest for its classes. The noise makes seeds differ.
    rng = np.random.default_rng(seed)
    largest_first = np.argsort(-counts.sum(1) * rng.lognormal(0, 0.5, len(counts)))
    for group in largest_first[:_ASSIGNED_ONE_BY_ONE]:
        fullness = ((assigned + counts[group] / 2) / wanted) @ counts[group]
        split_of_group[group] = np.argmin(fullness * rng.uniform(1, 1.05, len(wanted)))
        assigned[split_of_group[group]] += counts[group]

    # The small groups of each class are shuffled, and that sequence is cut in proportion to the room that is left.
    small = rng.permutation(largest_first[_ASSIGNED_ONE_BY_ONE:])
    for label in range(counts.shape[1]):
        of_class = small[counts[small].argmax(1) == label]
        sizes = counts[of_class, label]
        room = np.cumsum((wanted - assigned)[:, label].clip(1e-9))
        midpoints = np.cumsum(sizes) - sizes / 2
        split_of_group[of_class] = np.searchsorted(room / room[-1], midpoints / max(sizes.sum(), 1))
    return split_of_group[groups]


def complete_split(own: np.ndarray, groups: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Keep a corpus's own split (-1 for a post that has none), and draw whatever is missing."""
    # A post without a split follows its group: into test if any copy is there, else validation, else train.
    split_of_group = np.full(groups.max() + 1, -1)
    np.maximum.at(split_of_group, groups, own)
    splits = np.where(own < 0, split_of_group[groups], own)

    # Where a corpus names only some training posts, the others are the ones to hold out.
    names_only_train = (own <= TRAIN).all() and (splits < 0).any()
    to_draw = splits < 0 if names_only_train else splits <= TRAIN
    if to_draw.any():
        missing = [split for split in (VAL, TEST) if not (own == split).any()]
        options = np.array([TRAIN, *missing])
        splits[to_draw] = options[assign_groups(groups[to_draw], labels[to_draw], SHARES[options], seed)]
    return splits


def by_time(times: np.ndarray) -> np.ndarray:
    """The oldest 70% train and the newest 20% test. Posts with one time share a split."""
    cuts = np.quantile(times, np.cumsum(SHARES)[:2], method="lower")
    return np.searchsorted(cuts, times, side="left")


def times_to_split_by(cells: pa.ChunkedArray, column: str) -> np.ndarray:
    """Only their order matters, so any number will do, such as a year or a running id."""
    numbers = pd.to_numeric(cells.to_pandas(), errors="coerce").to_numpy(float)
    seconds = parse_times(cells)
    # Either all are read as plain numbers or none is, since 20240131 is also a date.
    if np.isnan(seconds).any() and not np.isnan(numbers).any():
        return numbers
    if unreadable := cells.filter(np.isnan(seconds)).to_pylist():
        raise VaeclipError(
            f"Cannot split by time: {len(unreadable):,} posts have no readable {column!r}, such as "
            f"{unreadable[0]!r}. Write times as 2024-01-31 09:30, or as epoch seconds."
        )
    return seconds


def check_split(splits: np.ndarray, labels: np.ndarray, classes: list[str], how: str, drawn: bool) -> None:
    """Refuse an empty split, and nearly one class in train or in any split that was drawn here."""
    # A split is nearly one class if the others together have under 5% of it, and under a fifth of their usual share.
    usual_minority_share = 1 - np.bincount(labels).max() / len(labels)
    least_minority_share = min(_RAREST_SHARE, usual_minority_share / 5)
    for split, name in enumerate(SPLITS):
        counts = np.bincount(labels[splits == split], minlength=max(len(classes), 1))
        lopsided = counts.sum() - counts.max() < counts.sum() * least_minority_share
        if not counts.sum() or (lopsided and (drawn or split == TRAIN)):
            held = f"nearly one class ({dict(zip(classes, counts.tolist()))})" if counts.sum() else "no posts"
            raise VaeclipError(
                f"The {how} leaves {name} with {held}. Split another way (see --split and --split-by), or label "
                "more posts that do not share an image or a text."
            )
    in_train = np.bincount(labels[splits == TRAIN], minlength=len(classes))
    if unseen := [name for name, posts in zip(classes, in_train) if not posts]:
        raise VaeclipError(
            f"The {how} leaves no post of the class {unseen[0]!r} in train, so it cannot be learned. Split another "
            "way (see --split and --split-by), label more such posts, or leave those labels blank."
        )
