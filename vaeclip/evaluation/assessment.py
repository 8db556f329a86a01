"""A model on the posts of a store that it has not been trained on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.copies.duplicates import duplicate_groups, near_copies
from vaeclip.copies.fingerprints import FINGERPRINTS, describe, has_image, has_text, identity, image_ids
from vaeclip.detector import NEEDS, Detector, wording
from vaeclip.errors import VaeclipError
from vaeclip.evaluation import metrics
from vaeclip.evaluation.baselines import Baselines
from vaeclip.evaluation.retrieval import PAIR_COLUMNS, pair_recalls
from vaeclip.settings import EvaluateSettings
from vaeclip.store.labelled import Labelled
from vaeclip.store.outputs import Output
from vaeclip.store.parts import Store, read_named
from vaeclip.threads import map_on_cores

MOST_FOR_RETRIEVAL = 25_000
_MOST_SLICES = 20
_LENGTHS = {"1-49 characters": 1, "50-99 characters": 50, "100-199 characters": 100, "200+ characters": 200}


@dataclass
class Assessment:
    store: Store
    detector: Detector
    known: pa.Table  # the model's training posts
    rows: np.ndarray
    posts: pa.Table
    groups: np.ndarray
    similarity: np.ndarray  # NaN for a post that is not a pair
    metrics: dict[str, Any]
    labels: np.ndarray
    probabilities: dict[str, np.ndarray]  # of the model, and of each baseline


def assess(
    store: Store, labelled: Labelled | None, model: Output, other: Output | None, settings: EvaluateSettings
) -> Assessment:
    """`labelled` is None for a model without classes."""
    detector = Detector.load(model.url, allow_fusion=settings.allow_fusion)
    rival = Detector.load(other.url, allow_fusion=settings.allow_fusion) if other else None
    if rival and rival.classes != detector.classes:
        raise VaeclipError(f"The models have different classes: {detector.classes} and {rival.classes}.")
    column = store.column(settings.slice_by) if settings.slice_by else None
    rows, labels = np.arange(store.rows), np.zeros(store.rows, dtype=np.int64)
    if labelled:
        if not labelled.labels:
            raise VaeclipError(f"{store.url} has no labels to evaluate on. Give them with --labels TABLE.")
        if unknown := sorted(set(labelled.labels) - set(detector.classes)):
            raise VaeclipError(f"The labels {unknown[:10]} are not among the model's classes {detector.classes}.")
        rows = labelled.rows
        labels = pc.index_in(pa.array(labelled.labels), pa.array(detector.classes)).to_numpy().astype(np.int64)

    posts = describe(store, rows, ["key", "group", *filter(None, [column])])
    usable = has_image(posts) | has_text(posts) if detector.classes else has_image(posts) & has_text(posts)
    known = read_named(model, "posts.parquet")
    trained_on = was_trained_on(posts, known)
    if other:
        trained_on |= was_trained_on(posts, read_named(other, "posts.parquet", ["key", "post", "side"]))
    kept = usable & ~trained_on
    if not kept.any():
        raise VaeclipError(
            f"Nothing is left to evaluate: {trained_on.sum():,} posts were used in training, "
            f"and {(~usable).sum():,} are empty."
        )
    rows, posts, labels = rows[kept], posts.filter(kept), labels[kept]
    groups = duplicate_groups(posts, posts["group"])
    sides = {row["values"]: row["counts"] for row in pc.value_counts(known["side"]).to_pylist()}
    known = known.filter(pc.equal(known["side"], "train"))
    copied = near_copies(posts.select(FINGERPRINTS), known)
    copied["any"] = copied["image"] | copied["text"]
    found: dict[str, Any] = {
        "n": len(rows),
        "split": {"protocol": detector.card["protocol"], "posts": sides},
        "left_out": {"trained_on": int((usable & trained_on).sum()), "nothing_usable": int((~usable).sum())},
        "leakage": {name: float(flags.mean()) for name, flags in copied.items()},
    }

    similarity, lengths, probabilities = _score(store, rows, model, detector, rival)
    if detector.classes:
        ours = probabilities["model"]
        theirs = probabilities.pop("against", None)

        def summary(values: np.ndarray, some: Any = slice(None)) -> dict[str, Any]:
            return metrics.summarise(labels[some], values[some], groups[some], detector.classes)

        def with_baselines(some: Any = slice(None)) -> dict[str, Any]:
            others = {name: summary(values, some) for name, values in probabilities.items() if name != "model"}
            return summary(ours, some) | {"baselines": others}

        found = with_baselines() | found
        found["calibration_error"] = metrics.calibration_error(labels > 0, 1 - ours[:, 0])
        found["confusion"] = metrics.RankedPredictions(labels, ours).confusion().tolist()
        found["thresholds"] = detector.card["thresholds"]
        suspect = labels > 0
        found["test_thresholds"] = metrics.threshold_table(suspect, 1 - ours[:, 0], np.ones(len(rows)), suspect.mean())
        found["threshold_gaps"] = metrics.threshold_gaps(found["thresholds"], found["test_thresholds"], suspect)
        slices = _slices(posts, lengths, copied["any"], column)
        found["slices"] = {
            name: {
                value: with_baselines(some) if name == "modality" else summary(ours, some)
                for value, some in values.items()
                if some.any()
            }
            for name, values in slices.items()
        }
        if theirs is not None:
            found["against"] = {
                "other": summary(theirs),
                "difference": metrics.paired_difference(labels, ours, theirs, groups),
            }
    else:
        found |= _retrieval(store, rows, posts, detector, rival)
    return Assessment(store, detector, known, rows, posts, groups, similarity, found, labels, probabilities)


def was_trained_on(posts: pa.Table, known: pa.Table) -> np.ndarray:
    """Whether a model trained or validated on each post, under whatever id.

    The model's own test posts never count, even where its split put a copy in train: that is leakage, and reported.
    """

    def among(values: pa.ChunkedArray, others: pa.ChunkedArray) -> np.ndarray:
        return pc.is_in(values, others.combine_chunks()).to_numpy(zero_copy_only=False)

    is_test = pc.equal(known["side"], "test")
    return among(posts["post"], known["post"].filter(pc.invert(is_test))) & ~among(
        identity(posts), identity(known).filter(is_test)
    )


def _score(
    store: Store, rows: np.ndarray, model: Output, detector: Detector, rival: Detector | None
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Each post's similarity, the length of its text, and its probabilities."""
    baselines = Baselines.load(model, store.width, len(detector.classes)) if detector.classes else None
    # Filled in place: anything that outlived a part would pin the megabytes of heap that scoring it had freed.
    columns: dict[str, np.ndarray] = {}

    def fill(placed: tuple[int, pa.Table]) -> None:
        start, part = placed
        scores = detector.score(part)
        found = {"similarity": scores["similarity"].to_numpy()}
        found["length"] = pc.utf8_length(part["text"]).fill_null(0).to_numpy()
        if baselines:
            for name, table in ({"model": scores} | ({"against": rival.score(part)} if rival else {})).items():
                found[name] = np.stack([table[f"p_{c}"].to_numpy() for c in detector.classes], axis=1)
            found |= baselines(*detector.embeddings(part), wording(part))
        for name, values in found.items():
            if name not in columns:
                columns.setdefault(name, np.empty((len(rows), *values.shape[1:]), values.dtype))
            columns[name][start : start + len(part)] = values

    def placed() -> Iterator[tuple[int, pa.Table]]:
        start = 0
        for part in store.take(rows, NEEDS):
            yield start, part
            start += len(part)

    map_on_cores(fill, placed())
    return columns.pop("similarity"), columns.pop("length"), columns


def _slices(
    posts: pa.Table, lengths: np.ndarray, copied: np.ndarray, column: str | None
) -> dict[str, dict[str, np.ndarray]]:
    image, text, band = has_image(posts), has_text(posts), np.searchsorted(list(_LENGTHS.values()), lengths, "right")
    slices = {
        "modality": {"image and text": image & text, "image only": image & ~text, "text only": text & ~image},
        "text_length": {name: band == position for position, name in enumerate(_LENGTHS, 1)},
        "near_copy_in_train": {"yes": copied, "no": ~copied},
    }
    if column:
        values = posts[column].to_pandas()
        numbers = pd.to_numeric(values, errors="coerce")
        if numbers.nunique() > 8 and numbers.count() >= 0.9 * values.count():
            bands = numbers.groupby(pd.qcut(numbers, 4, duplicates="drop", labels=False))
            slices[column] = {f"{band.min():g} to {band.max():g}": values.index.isin(band.index) for _, band in bands}
        else:
            slices[column] = {name: (values == name).to_numpy() for name in values.value_counts().index[:_MOST_SLICES]}
        slices[column]["(other or blank)"] = ~np.any([np.zeros(len(values), bool), *slices[column].values()], axis=0)
    return slices


def _retrieval(
    store: Store, rows: np.ndarray, posts: pa.Table, detector: Detector, rival: Detector | None
) -> dict[str, Any]:
    """In a larger set, a sample of whole images with all their captions."""
    ids = image_ids(posts)
    some = np.sort(
        np.argsort(np.random.default_rng(0).permutation(ids.max() + 1)[ids], kind="stable")[:MOST_FOR_RETRIEVAL]
    )
    pairs = store.rows_at(rows[some], PAIR_COLUMNS)

    def measured(model: Detector | None) -> dict[str, Any]:
        return {"retrieval": pair_recalls(pairs, model.ensemble.networks[0].matcher if model else None)}

    found = measured(detector) | {"retrieval_pairs": len(some), "baselines": {"untrained encoder": measured(None)}}
    return found | ({"against": {"other": measured(rival)}} if rival else {})
