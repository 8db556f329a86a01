"""Evaluating a classifier: its metrics beside the baselines', and its report."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.detector.api import Detector
from vaeclip.detector.card import SavedModel
from vaeclip.detector.thresholds import threshold_table
from vaeclip.errors import VaeclipError
from vaeclip.evaluation import metrics
from vaeclip.evaluation.baselines import Baselines
from vaeclip.evaluation.figures import Plots
from vaeclip.evaluation.report import Report
from vaeclip.evaluation.unseen import Arrays, UnseenPosts, find_unseen
from vaeclip.features.fingerprints import has_image, has_text
from vaeclip.store.labelled import Labelled
from vaeclip.store.reader import Store

_MOST_SLICES = 20
_FEWEST_VALUES_FOR_QUARTILES = 9
_SHORTEST_OF_BAND = {"1-49 characters": 1, "50-99 characters": 50, "100-199 characters": 100, "200+ characters": 200}
_MAPPED_POSTS = 600
_BASELINE = "baseline "  # in front of a baseline's name, among the arrays of `_score`


def evaluate_classifier(
    store: Store, labelled: Labelled, model: SavedModel, rival: SavedModel | None, slice_by: str | None
) -> tuple[dict[str, Any], bytes]:
    """The metrics and the report."""
    classes = model.card.classes
    if not labelled.labels:
        raise VaeclipError(f"{store.url} has no labels to evaluate on. Give them with --labels TABLE.")
    if unknown := sorted(set(labelled.labels) - set(classes)):
        raise VaeclipError(f"The labels {unknown[:10]} are not among the model's classes {classes}.")
    detector = Detector.from_saved(model)
    posts = find_unseen(store, labelled.rows, model, rival)
    labels = labelled.class_numbers(classes)[np.searchsorted(labelled.rows, posts.rows)]

    scored = _score(posts, detector, Baselines.load(model))
    ours = scored["model"]
    baselines = {name.removeprefix(_BASELINE): values for name, values in scored.items() if name.startswith(_BASELINE)}

    def summary(probabilities: np.ndarray, some: Any = slice(None)) -> dict[str, Any]:
        return metrics.summarise(labels[some], probabilities[some], posts.groups[some], classes)

    def beside_baselines(some: Any = slice(None)) -> dict[str, Any]:
        return summary(ours, some) | {"baselines": {name: summary(values, some) for name, values in baselines.items()}}

    suspect, suspicion = labels > 0, 1 - ours[:, 0]
    found = beside_baselines() | posts.metrics
    found["calibration_error"] = metrics.calibration_error(suspect, suspicion)
    found["confusion"] = metrics.RankedPredictions(labels, ours).confusion().tolist()
    found["thresholds"] = model.card.thresholds
    found["test_thresholds"] = threshold_table(suspect, suspicion, np.ones(len(labels)), suspect.mean())
    found["threshold_gaps"] = metrics.threshold_gaps(found["thresholds"], found["test_thresholds"], suspect)
    found["slices"] = {}
    for by, slices in _slices(posts, scored["length"], slice_by).items():
        occupied = {name: some for name, some in slices.items() if some.any()}
        found["slices"][by] = {
            name: beside_baselines(some) if by == "modality" else summary(ours, some) for name, some in occupied.items()
        }
    if rival:
        theirs = _score(posts, Detector.from_saved(rival), None)["model"]
        difference = metrics.paired_difference(labels, ours, theirs, posts.groups)
        found["against"] = {"other": summary(theirs), "difference": difference}

    report = Report(posts, detector, labels)
    _plot(report.plots, posts, detector, labels, ours, baselines)
    least_sure_first = np.argsort(ours[np.arange(len(labels)), labels])
    is_wrong = ours.argmax(1) != labels
    report.add_examples("Top flagged posts", np.argsort(ours[:, 0]))
    report.add_examples("Worst errors", least_sure_first[is_wrong[least_sure_first]])
    gap = next(map(metrics.describe_gap, found["threshold_gaps"]), None)
    return found, report.render("detection.html", scored["similarity"], metrics=found, gap=gap)


def _score(posts: UnseenPosts, detector: Detector, baselines: Baselines | None) -> Arrays:
    """The probabilities of the `model` and of each baseline, with each post's `similarity` and text `length`."""

    def score(part: pa.Table) -> Arrays:
        scores = detector.score(part)
        found = {
            "model": np.stack([scores[f"p_{name}"].to_numpy() for name in detector.classes], axis=1),
            "similarity": scores["similarity"].to_numpy(),
            "length": pc.utf8_length(part["text"]).fill_null(0).to_numpy(),
        }
        if baselines:
            found |= {_BASELINE + name: values for name, values in baselines(detector.batch(part)).items()}
        return found

    return posts.compute(score, detector.columns, detector.column_groups)


def _slices(posts: UnseenPosts, lengths: np.ndarray, column: str | None) -> dict[str, Arrays]:
    """For each way to break the posts down, the name of each slice with a mask of its posts."""
    image, text = has_image(posts.fingerprints), has_text(posts.fingerprints)
    band = np.searchsorted(list(_SHORTEST_OF_BAND.values()), lengths, "right")
    slices = {
        "modality": {"image and text": image & text, "image only": image & ~text, "text only": text & ~image},
        "text_length": {name: band == position for position, name in enumerate(_SHORTEST_OF_BAND, 1)},
        "near_copy_in_train": {"yes": posts.has_copy_in_train, "no": ~posts.has_copy_in_train},
    }
    if column:
        slices[column] = _slices_by_value(posts.store.rows_at(posts.rows, [column])[column].to_pandas())
    return slices


def _slices_by_value(values: pd.Series) -> Arrays:
    """Quartiles for a column of numbers, and else its commonest values."""
    numbers = pd.to_numeric(values, errors="coerce")
    if numbers.nunique() >= _FEWEST_VALUES_FOR_QUARTILES and numbers.count() >= 0.9 * values.count():
        quartiles = numbers.groupby(pd.qcut(numbers, 4, duplicates="drop", labels=False))
        slices = {f"{some.min():g} to {some.max():g}": values.index.isin(some.index) for _, some in quartiles}
    else:
        slices = {name: (values == name).to_numpy() for name in values.value_counts().index[:_MOST_SLICES]}
    in_a_slice = np.any([np.zeros(len(values), bool), *slices.values()], axis=0)
    return slices | {"(other or blank)": ~in_a_slice}


def _plot(
    plots: Plots, posts: UnseenPosts, detector: Detector, labels: np.ndarray, ours: np.ndarray, baselines: Arrays
) -> None:
    suspect = labels > 0
    curves = {"model": ours} | {name: values for name, values in baselines.items() if name != "majority"}
    if suspect.any() and not suspect.all():
        plots.curves(suspect, {name: probabilities[:, 1:].sum(1) for name, probabilities in curves.items()})
    plots.calibration(suspect, ours[:, 1:].sum(1))
    some = np.sort(np.random.default_rng(0).permutation(len(labels))[:_MAPPED_POSTS])
    batch = detector.batch(posts.store.rows_at(posts.rows[some], detector.columns, detector.column_groups))
    plots.feature_map(detector.model.features(batch, fold=0)["fused"], labels[some], detector.classes)
