"""Deal whole groups to the sides of a split, or to folds."""

import numpy as np
import pandas as pd

from vaeclip.errors import VaeclipError

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
SHARES = np.array([0.7, 0.1, 0.2])
RAREST_SHARE = 0.05  # a side is nearly one class if the others together have less than this, and a fifth of their due
_DEALT_ONE_BY_ONE = 2000


def assign_groups(groups: np.ndarray, labels: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """A side for each post, so that groups stay whole and each side gets close to its share of each class."""
    groups = np.unique(groups, return_inverse=True)[1]
    counts = np.zeros((groups.max() + 1, labels.max() + 1))
    np.add.at(counts, (groups, labels), 1)
    due = np.outer(shares / shares.sum(), counts.sum(0)) + 1e-9
    rng = np.random.default_rng(seed)
    # Large groups go first, while there is room for them. The noise makes each seed a different draw.
    order = np.argsort(-counts.sum(1) * rng.lognormal(0, 0.5, len(counts)))
    held, sides = np.zeros_like(due), np.zeros(len(counts), dtype=np.int64)
    for group in order[:_DEALT_ONE_BY_ONE]:
        fullness = ((held + counts[group] / 2) / due) @ counts[group]
        sides[group] = np.argmin(fullness * rng.uniform(1, 1.05, len(due)))
        held[sides[group]] += counts[group]
    rest = rng.permutation(order[_DEALT_ONE_BY_ONE:])
    for label in range(counts.shape[1]):
        some = rest[counts[rest].argmax(1) == label]
        room = np.cumsum((due - held)[:, label].clip(1e-9))
        filled = np.cumsum(counts[some, label]) - counts[some, label] / 2
        sides[some] = np.searchsorted(room / room[-1], filled / max(counts[some, label].sum(), 1))
    return sides[groups]


def complete_split(own: np.ndarray, groups: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Keep a corpus's own sides (-1 where it has none), and draw whatever is missing."""
    sides = own.copy()
    latest = np.full(groups.max() + 1, -1)
    np.maximum.at(latest, groups, own)
    sides[own < 0] = latest[groups[own < 0]]
    missing = [side for side in (VAL, TEST) if not (own == side).any()]
    # Where a corpus names only some training posts, the others are the ones to hold out.
    names_only_train = (own <= TRAIN).all() and (sides < 0).any()
    drawn = sides < 0 if names_only_train else sides <= TRAIN
    if drawn.any():
        options = np.array([TRAIN, *missing])
        sides[drawn] = options[assign_groups(groups[drawn], labels[drawn], SHARES[options], seed)]
    return sides


def by_time(times: np.ndarray) -> np.ndarray:
    """The oldest 70% train and the newest 20% test. Posts with one time share a side."""
    cuts = np.quantile(times, np.cumsum(SHARES)[:2], method="lower")
    return np.searchsorted(cuts, times, side="left")


def parse_times(cells: list[str | None], column: str) -> np.ndarray:
    """Seconds, from ISO dates, Twitter's dates, or epoch seconds or milliseconds. Day-month order is never guessed."""
    text = pd.Series(cells, dtype="string")
    numbers = pd.to_numeric(text, errors="coerce").astype(float)
    seconds = numbers.where(numbers < 1e11, numbers / 1000)
    for form in ("ISO8601", "%a %b %d %H:%M:%S %z %Y"):
        dates = pd.to_datetime(text.where(seconds.isna()), format=form, errors="coerce", utc=True)
        seconds = seconds.fillna((dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds())
    if seconds.isna().any():
        raise VaeclipError(
            f"Cannot split by time: {seconds.isna().sum():,} posts have no readable {column!r}, such as "
            f"{cells[seconds.isna().argmax()]!r}. Write times as 2024-01-31 09:30, or as epoch seconds."
        )
    return seconds.to_numpy()


def check_split(sides: np.ndarray, labels: np.ndarray, classes: list[str], how: str, drawn: bool) -> None:
    """Refuse a split with an empty side, or with nearly one class in train or in any side that we drew."""
    overall = 1 - np.bincount(labels).max() / len(labels)
    for side, name in enumerate(SPLITS):
        counts = np.bincount(labels[sides == side], minlength=max(len(classes), 1))
        lopsided = counts.sum() - counts.max() < counts.sum() * min(RAREST_SHARE, overall / 5)
        if not counts.sum() or (lopsided and (drawn or side == TRAIN)):
            held = f"nearly one class ({dict(zip(classes, counts.tolist()))})" if counts.sum() else "no posts"
            raise VaeclipError(
                f"The {how} leaves {name} with {held}. Split another way (see --split and --split-by), or label "
                "more posts that do not share an image or a text."
            )
    in_train = np.bincount(labels[sides == TRAIN], minlength=len(classes))
    if unseen := [name for name, posts in zip(classes, in_train) if not posts]:
        raise VaeclipError(
            f"The {how} leaves no post of the class {unseen[0]!r} in train, so it cannot be learned. Split another "
            "way (see --split and --split-by), label more such posts, or leave those labels blank."
        )
