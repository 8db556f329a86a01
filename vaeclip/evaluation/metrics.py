"""The paper's metrics with bootstrap intervals over groups, calibration, and the table of thresholds."""

from collections.abc import Iterator
from typing import Any

import numpy as np

THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
PREVALENCES = (0.01, 0.05, 0.2)
HEADLINE = ("accuracy", "auc", "macro_f1", "average_precision")
_BINS = 10
_LARGE_GAP = 0.1  # between a rate on validation posts and the same rate on test posts
_RATES = {"false_positive_rate": "false-positive rate", "recall": "recall"}
_FEWEST_GROUPS = 5  # with fewer, an interval would only mislead


class RankedPredictions:
    """Labels [N] and probabilities [N, C], sorted once so that each bootstrap replicate takes linear time."""

    def __init__(self, labels: np.ndarray, probabilities: np.ndarray) -> None:
        self.labels, self.probabilities = labels, probabilities
        self.classes = probabilities.shape[1]
        self.cells = labels * self.classes + probabilities.argmax(1)
        # With two classes, one ranking serves both. The first ranking is always by suspicion.
        targets = [(labels > 0, probabilities[:, 1:].sum(1))]
        targets += [(labels == c, probabilities[:, c]) for c in range(1, self.classes) if self.classes > 2]
        self.rankings = [2 * np.unique(-scores, return_inverse=True)[1] + positive for positive, scores in targets]

    def confusion(self, weights: np.ndarray | None = None) -> np.ndarray:
        """[true, predicted]"""
        return np.bincount(self.cells, weights, self.classes**2).reshape(self.classes, -1)

    @np.errstate(invalid="ignore", divide="ignore")
    def figures(self, weights: np.ndarray | None = None) -> np.ndarray:
        """`HEADLINE`, then precision, recall and F1 for each class. NaN where a figure is undefined."""
        confusion = self.confusion(weights)
        hits, true, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
        f1 = 2 * hits / (true + predicted)
        aucs, precisions = [], []
        for ranking in self.rankings:
            negative, positive = np.bincount(ranking, weights, (ranking.max() | 1) + 1).reshape(-1, 2).T
            above = positive.cumsum()
            aucs.append(negative @ (above - positive / 2) / (negative.sum() * positive.sum()))
            precisions.append(positive @ (above / (above + negative.cumsum()).clip(1e-12)) / positive.sum())
        defined = [auc for auc in aucs if not np.isnan(auc)] or [np.nan]
        headline = [hits.sum() / true.sum(), np.mean(defined), np.nanmean(f1), precisions[0]]
        return np.concatenate([headline, np.stack([hits / predicted, hits / true, f1], axis=1).ravel()])


def resamplings(groups: np.ndarray) -> Iterator[np.ndarray]:
    """Weights [N] that draw whole groups with replacement, since copies of one post are not independent."""
    groups = np.unique(groups, return_inverse=True)[1]
    n, rng = groups.max() + 1, np.random.default_rng(0)
    for _ in range(np.clip(5_000_000 // len(groups), 40, 1000) if n >= _FEWEST_GROUPS else 0):
        yield np.bincount(rng.integers(n, size=n), minlength=n)[groups].astype(np.float64)


def summarise(labels: np.ndarray, probabilities: np.ndarray, groups: np.ndarray, classes: list[str]) -> dict[str, Any]:
    scored = RankedPredictions(labels, probabilities)
    values = [_number(value) for value in scored.figures()]
    intervals = _intervals(np.array([scored.figures(weights) for weights in resamplings(groups)]))

    def named(names: tuple[str, ...], start: int) -> dict[str, Any]:
        return dict(zip(names, values[start:])) | {
            "intervals": dict.fromkeys(names) | dict(zip(names, intervals[start:]))
        }

    each = {
        name: named(("precision", "recall", "f1"), len(HEADLINE) + 3 * c) | {"n": int((labels == c).sum())}
        for c, name in enumerate(classes)
    }
    return {"n": len(labels), "groups": len(np.unique(groups)), **named(HEADLINE, 0), "classes": each}


def paired_difference(labels: np.ndarray, ours: np.ndarray, theirs: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    first, second = RankedPredictions(labels, ours), RankedPredictions(labels, theirs)
    intervals = _intervals(
        np.array([first.figures(weights) - second.figures(weights) for weights in resamplings(groups)])
    )
    return dict(zip(HEADLINE, map(_number, first.figures() - second.figures()))) | {
        "intervals": dict.fromkeys(HEADLINE) | dict(zip(HEADLINE, intervals))
    }


def reliability(suspect: np.ndarray, suspicion: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each occupied tenth of suspicion: its posts, their mean suspicion, and the share that is not real."""
    bins = (suspicion * _BINS).astype(int).clip(0, _BINS - 1)
    counts = np.bincount(bins)
    used = counts > 0
    return (
        counts[used],
        np.bincount(bins, suspicion)[used] / counts[used],
        np.bincount(bins, suspect)[used] / counts[used],
    )


def calibration_error(suspect: np.ndarray, suspicion: np.ndarray) -> float:
    counts, expected, found = reliability(suspect, suspicion)
    return float(np.average(np.abs(expected - found), weights=counts))


@np.errstate(invalid="ignore")
def threshold_table(
    suspect: np.ndarray, suspicion: np.ndarray, weights: np.ndarray, own_prevalence: float
) -> list[dict[str, Any]]:
    """Precision and the share flagged are for the labelled set's own prevalence, and then for lower ones."""
    table = []
    for threshold in THRESHOLDS:
        flagged = weights * (suspicion >= threshold)
        recall, false_rate = (flagged[side].sum() / weights[side].sum() for side in (suspect, ~suspect))
        shares = np.array([own_prevalence, *PREVALENCES])
        flagged_shares = shares * recall + (1 - shares) * false_rate
        precision, *others = map(_number, shares * recall / flagged_shares)
        table.append(
            {
                "threshold": threshold,
                "precision": precision,
                "recall": _number(recall),
                "false_positive_rate": _number(false_rate),
                "share_flagged": _number(flagged_shares[0]),
                "precision_at_prevalence": dict(zip(map(str, PREVALENCES), others)),
            }
        )
    return table


def threshold_gaps(
    validation: list[dict[str, Any]], test: list[dict[str, Any]], suspect: np.ndarray
) -> list[dict[str, Any]]:
    """Where test is worse than validation by more than chance explains. The usual threshold of .5 comes first."""
    posts = {"recall": suspect.sum(), "false_positive_rate": (~suspect).sum()}
    gaps = []
    for expected, found in zip(validation, test):
        for rate in _RATES:
            before, now = expected[rate], found[rate]
            if before is None or now is None:
                continue
            middle = (before + now) / 2
            standard_error = (middle * (1 - middle) / posts[rate]) ** 0.5
            worse_by = before - now if rate == "recall" else now - before
            if worse_by > max(_LARGE_GAP, 3 * standard_error):
                gaps.append({"threshold": expected["threshold"], "rate": rate, "validation": before, "test": now})
    return sorted(gaps, key=lambda gap: (abs(gap["threshold"] - 0.5), -abs(gap["test"] - gap["validation"])))


def describe_gap(gap: dict[str, Any]) -> str:
    return (
        f"The validation figures do not hold on these posts: at threshold {gap['threshold']}, the "
        f"{_RATES[gap['rate']]} is {gap['test']:.2f} here and was {gap['validation']:.2f} on validation."
    )


def _intervals(replicates: np.ndarray) -> list[list[float] | None]:
    """95%, for each figure. Empty if there are no replicates."""
    columns = (column[~np.isnan(column)] for column in replicates.T)
    return [np.quantile(column, [0.025, 0.975]).tolist() if len(column) else None for column in columns]


def _number(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
