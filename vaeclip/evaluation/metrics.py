"""The paper's metrics with bootstrap intervals over groups, and measures of calibration."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vaeclip.detector.thresholds import as_json_number

HEADLINE = ("accuracy", "auc", "macro_f1", "average_precision")
OF_EACH_CLASS = ("precision", "recall", "f1")
_BINS = 10
_LARGE_GAP = 0.1  # between a rate on validation posts and the same rate on test posts
_RATES = {"false_positive_rate": "false-positive rate", "recall": "recall"}
_FEWEST_GROUPS = 5  # with fewer, an interval would only mislead


class RankedPredictions:
    """Labels [N] and probabilities [N, C], sorted once so that each bootstrap replicate takes linear time."""

    def __init__(self, labels: np.ndarray, probabilities: np.ndarray) -> None:
        self.classes = probabilities.shape[1]
        self.cells = labels * self.classes + probabilities.argmax(1)  # of the confusion matrix
        # Real against the rest comes first. With two classes, that serves for the other class too.
        targets = [(labels > 0, probabilities[:, 1:].sum(1))]
        if self.classes > 2:
            targets += [(labels == label, probabilities[:, label]) for label in range(1, self.classes)]
        # A post's bin is twice the rank of its score, plus 1 if it is a positive. Tied scores share a rank.
        self.bins = [2 * np.unique(-scores, return_inverse=True)[1] + is_positive for is_positive, scores in targets]

    def confusion(self, weights: np.ndarray | None = None) -> np.ndarray:
        """[true, predicted]"""
        return np.bincount(self.cells, weights, self.classes**2).reshape(self.classes, -1)

    @np.errstate(invalid="ignore", divide="ignore")
    def figures(self, weights: np.ndarray | None = None) -> np.ndarray:
        """`HEADLINE`, and then `OF_EACH_CLASS` for each class. NaN where a figure is undefined."""
        confusion = self.confusion(weights)
        hits, true, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
        f1 = 2 * hits / (true + predicted)
        aucs, average_precisions = zip(*(_auc_and_average_precision(bins, weights) for bins in self.bins))
        defined_aucs = [auc for auc in aucs if not np.isnan(auc)] or [np.nan]
        headline = [hits.sum() / true.sum(), np.mean(defined_aucs), np.nanmean(f1), average_precisions[0]]
        return np.concatenate([headline, np.stack([hits / predicted, hits / true, f1], axis=1).ravel()])


def _auc_and_average_precision(bins: np.ndarray, weights: np.ndarray | None) -> tuple[float, float]:
    ranks = bins.max() // 2 + 1
    negatives, positives = np.bincount(bins, weights, 2 * ranks).reshape(ranks, 2).T  # at each rank, highest first
    positives_so_far = positives.cumsum()
    auc = negatives @ (positives_so_far - positives / 2) / (negatives.sum() * positives.sum())
    precisions = positives_so_far / (positives_so_far + negatives.cumsum()).clip(1e-12)
    return auc, positives @ precisions / positives.sum()


def bootstrap_weights(groups: np.ndarray) -> Iterator[np.ndarray]:
    """Weights [N] that draw whole groups with replacement, since copies of one post are not independent."""
    groups = np.unique(groups, return_inverse=True)[1]
    n, rng = groups.max() + 1, np.random.default_rng(0)
    if n < _FEWEST_GROUPS:
        return
    replicates = np.clip(5_000_000 // len(groups), 40, 1000)  # fewer for a large set, whose intervals are narrow
    for _ in range(replicates):
        times_drawn = np.bincount(rng.integers(n, size=n), minlength=n)
        yield times_drawn[groups].astype(np.float64)


def summarise(labels: np.ndarray, probabilities: np.ndarray, groups: np.ndarray, classes: list[str]) -> dict[str, Any]:
    ranked = RankedPredictions(labels, probabilities)
    values = ranked.figures()
    replicates = np.array([ranked.figures(weights) for weights in bootstrap_weights(groups)]).reshape(-1, len(values))
    by_class = {}
    for label, name in enumerate(classes):
        start = len(HEADLINE) + len(OF_EACH_CLASS) * label
        figures = _with_intervals(OF_EACH_CLASS, values[start:], replicates[:, start:])
        by_class[name] = figures | {"n": int((labels == label).sum())}
    sizes = {"n": len(labels), "groups": len(np.unique(groups))}
    return sizes | _with_intervals(HEADLINE, values, replicates) | {"classes": by_class}


def paired_difference(labels: np.ndarray, ours: np.ndarray, theirs: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    first, second = RankedPredictions(labels, ours), RankedPredictions(labels, theirs)
    values = first.figures() - second.figures()
    replicates = [first.figures(weights) - second.figures(weights) for weights in bootstrap_weights(groups)]
    return _with_intervals(HEADLINE, values, np.array(replicates).reshape(-1, len(values)))


def _with_intervals(names: tuple[str, ...], values: np.ndarray, replicates: np.ndarray) -> dict[str, Any]:
    """The leading `values` by name, with the 95% interval of each one's column of `replicates`."""
    intervals = {}
    for name, column in zip(names, replicates.T):
        defined = column[~np.isnan(column)]
        intervals[name] = np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else None
    return dict(zip(names, map(as_json_number, values))) | {"intervals": intervals}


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
