"""report.html for an assessment."""

from typing import Any

import numpy as np
import pyarrow as pa

from vaeclip.copies.fingerprints import as_matrix, embedding_bits
from vaeclip.copies.neighbours import SIGN_BITS, nearest_codes
from vaeclip.detector import NEEDS
from vaeclip.evaluation.assessment import Assessment
from vaeclip.evaluation.figures import Plots
from vaeclip.evaluation.metrics import describe_gap
from vaeclip.evaluation.pages import example_posts, one_a_group, render
from vaeclip.papers.mixture import Mixture
from vaeclip.store.parts import EMBEDDINGS

_EXAMPLES = 10
_MAPPED_POSTS = 600


def report_page(assessment: Assessment) -> bytes:
    detector, labels, similarity = assessment.detector, assessment.labels, assessment.similarity
    plots, examples = Plots(), {}
    if detector.classes:
        suspicions = {
            name: values[:, 1:].sum(1) for name, values in assessment.probabilities.items() if name != "majority"
        }
        if 0 < (labels > 0).mean() < 1:
            plots.curves(labels > 0, suspicions)
        plots.calibration(labels > 0, suspicions["model"])
        some = np.sort(np.random.default_rng(0).permutation(len(labels))[:_MAPPED_POSTS])
        fused = detector.stored_features(assessment.store.rows_at(assessment.rows[some], NEEDS))["fused"]
        plots.feature_map(fused, labels[some], detector.classes)
        probabilities = assessment.probabilities["model"]
        least_sure = np.argsort(probabilities[np.arange(len(labels)), labels])
        examples["Top flagged posts"] = _examples(assessment, np.argsort(probabilities[:, 0]))
        examples["Worst errors"] = _examples(assessment, least_sure[(probabilities.argmax(1) != labels)[least_sure]])
    else:
        examples["Worst pairs"] = _examples(assessment, np.argsort(similarity))
    matcher, cosines = detector.ensemble.networks[0].matcher, similarity[~np.isnan(similarity)]
    if matcher and len(cosines):
        plots.mixture(cosines, Mixture(*matcher.mixture.tolist()), detector.ensemble.settings.gmm_threshold)
    plots.training(detector.card["history"])
    gap = next(map(describe_gap, assessment.metrics.get("threshold_gaps", [])), None)
    return render(
        "report.html", metrics=assessment.metrics, card=detector.card, gap=gap, plots=plots, examples=examples
    )


def _examples(assessment: Assessment, order: np.ndarray) -> list[dict[str, Any]]:
    chosen, classes = one_a_group(order, assessment.groups, _EXAMPLES), assessment.detector.classes
    if not len(chosen):
        return []
    sizes, rows = np.bincount(assessment.groups)[assessment.groups[chosen]], assessment.rows[chosen]
    posts = example_posts(assessment.store, rows)
    scores = assessment.detector.score(assessment.store.rows_at(rows, NEEDS)).to_pylist()
    nearest = _nearest(assessment, chosen) if classes else [[]] * len(chosen)
    return [
        post | score | {"label": classes[label] if classes else None, "copies": int(size) - 1, "nearest": near}
        for post, score, label, size, near in zip(posts, scores, assessment.labels[chosen], sizes, nearest)
    ]


def _nearest(assessment: Assessment, chosen: np.ndarray) -> list[list[dict[str, Any]]]:
    """For each post, the training post with the closest image and the one with the closest text."""
    store, known = assessment.store, assessment.known
    posts = store.rows_at(assessment.rows[chosen], EMBEDDINGS)
    found: list[list[dict[str, Any]]] = [[] for _ in range(len(posts))]
    for by in ("image", "text"):
        (rows, queries), (known_rows, bits) = (
            as_matrix(pa.chunked_array([embedding_bits(posts[f"{by}_embedding"], store.width)])),
            as_matrix(known[f"{by}_bits"]),
        )
        if len(rows) and len(known_rows):
            distances, positions = nearest_codes(queries, bits, 1)
            neighbours = known.select(["id", "label", "excerpt"]).take(known_rows[positions[:, 0]]).to_pylist()
            for row, distance, neighbour in zip(rows, distances[:, 0], neighbours):
                found[row].append(neighbour | {"by": by, "cosine": float(np.cos(np.pi * distance / SIGN_BITS))})
    return found
