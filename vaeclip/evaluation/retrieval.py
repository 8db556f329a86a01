"""Evaluating a matcher that stands alone: how well it finds each image's text, and each text's image."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vaeclip.copies.identity import image_ids, text_ids
from vaeclip.detector.api import Detector
from vaeclip.detector.card import SavedModel
from vaeclip.evaluation.report import Report
from vaeclip.evaluation.unseen import Arrays, find_unseen
from vaeclip.features.batch import Batch
from vaeclip.papers.matcher import Matcher
from vaeclip.papers.retrieval import recalls, retrieval_ranks
from vaeclip.store.columns import EMBEDDINGS
from vaeclip.store.reader import Store

PAIR_COLUMNS = [*EMBEDDINGS, "image_hashes", "text_hash"]
MOST_PAIRS = 25_000


def evaluate_matcher(store: Store, model: SavedModel, rival: SavedModel | None) -> tuple[dict[str, Any], bytes]:
    """The metrics and the report."""
    detector = Detector.from_saved(model)
    posts = find_unseen(store, np.arange(store.rows), model, rival)
    sample = _sample_whole_images(image_ids(posts.fingerprints))
    pairs = store.rows_at(posts.rows[sample], PAIR_COLUMNS)

    def measured(matcher: Matcher | None) -> dict[str, Any]:
        return {"retrieval": pair_recalls(pairs, matcher)}

    found = posts.metrics | measured(detector.model.matcher)
    found |= {"retrieval_pairs": len(sample), "baselines": {"untrained encoder": measured(None)}}
    if rival:
        found["against"] = {"other": measured(Detector.from_saved(rival).model.matcher)}

    def score(part: pa.Table) -> Arrays:
        return {"similarity": detector.score(part)["similarity"].to_numpy()}

    similarity = posts.compute(score, detector.columns, detector.column_groups)["similarity"]
    report = Report(posts, detector)
    report.add_examples("Worst pairs", np.argsort(similarity))
    return found, report.render("retrieval.html", similarity, metrics=found)


@torch.inference_mode()
def pair_recalls(pairs: pa.Table, matcher: Matcher | None = None) -> dict[str, dict[str, float]]:
    """R@1, R@5 and R@10 for rows of a store that each have an image and a text. They need the `PAIR_COLUMNS`."""
    batch = Batch.from_table(pairs, width=len(pairs[EMBEDDINGS[0]][0]))
    batch = matcher(batch) if matcher else batch
    return recalls(retrieval_ranks(batch.embeddings, {"image": image_ids(pairs), "text": text_ids(pairs)}))


def _sample_whole_images(ids: np.ndarray) -> np.ndarray:
    """The positions of at most `MOST_PAIRS` pairs. An image comes with all of its captions."""
    rank_of_image = np.random.default_rng(0).permutation(ids.max() + 1)
    return np.sort(np.argsort(rank_of_image[ids], kind="stable")[:MOST_PAIRS])
