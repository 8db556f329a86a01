"""Mismatch probabilities and duplicate groups for a whole store, with no labels and no model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from vaeclip import storage
from vaeclip.copies.duplicates import duplicate_groups, first_of_each_group
from vaeclip.copies.identity import image_ids, text_ids
from vaeclip.detector.thresholds import as_json_number
from vaeclip.evaluation.figures import Plots
from vaeclip.evaluation.pages import example_posts, render
from vaeclip.features.fingerprints import FINGERPRINT_COLUMNS, FINGERPRINTS, has_image, has_text
from vaeclip.papers.mixture import Mixture, fit_anchored, random_pairings
from vaeclip.store.columns import EMBEDDINGS, embedding_matrices
from vaeclip.store.reader import Store
from vaeclip.threads import map_on_cores

FEWEST_PAIRS = 10
_FLAGGED_FROM = 0.5
_SAMPLED_PAIRS = 4096
_PAIRS_SHOWN = 40
_GROUPS_SHOWN = 10


@dataclass(frozen=True)
class Audit:
    """Each array has one entry a post of the store."""

    similarity: np.ndarray  # NaN for a post that is not a pair
    mismatch_probability: np.ndarray  # NaN too where there is no mixture
    groups: np.ndarray
    mixture: Mixture | None

    def summary(self) -> dict[str, int]:
        sizes = np.bincount(self.groups)
        return {
            "posts": len(self.groups),
            "pairs": int((~np.isnan(self.similarity)).sum()),
            "flagged": int((self.mismatch_probability >= _FLAGGED_FROM).sum()),
            "duplicate_groups": int((sizes > 1).sum()),
            "posts_in_duplicate_groups": int(sizes[sizes > 1].sum()),
        }

    def table(self, posts: pa.Table, start: int) -> pa.Table:
        """The findings for one part of the store, whose first post is the store's row `start`."""
        rows = slice(start, start + len(posts))
        return pa.table(
            {
                "id": posts["id"],
                "mismatch_probability": pa.array(self.mismatch_probability[rows], from_pandas=True),
                "similarity": pa.array(self.similarity[rows], from_pandas=True),
                "duplicate_group": self.groups[rows],
                "status": posts["status"],
                "key": posts["key"],
            }
        )


def audit_store(store: Store, advance: Callable[[int], None]) -> Audit:
    def read(part: str) -> tuple[np.ndarray, pa.Table]:
        posts = store.reader(part).read([*FINGERPRINT_COLUMNS, *EMBEDDINGS], [FINGERPRINTS])
        embeddings = embedding_matrices(posts, store.width, np.float32)
        cosines = _cosines(embeddings["image"], embeddings["text"])
        advance(len(posts))
        return np.where(has_image(posts) & has_text(posts), cosines, np.nan), posts.select(FINGERPRINT_COLUMNS)

    cosines, parts = zip(*map_on_cores(read, store.parts, storage.readers_for(store.url)))
    similarity, fingerprints = np.concatenate(cosines), pa.concat_tables(parts)
    pairs = np.flatnonzero(~np.isnan(similarity))
    probability = np.full_like(similarity, np.nan)
    mixture = _fit_mixture(store, fingerprints, pairs, similarity[pairs])
    if mixture:
        probability[pairs] = 1 - mixture.clean_probability(similarity[pairs])
    pa.default_memory_pool().release_unused()  # what reading has freed, before grouping takes its own
    return Audit(similarity, probability, duplicate_groups(fingerprints), mixture)


def _fit_mixture(store: Store, fingerprints: pa.Table, pairs: np.ndarray, cosines: np.ndarray) -> Mixture | None:
    """None if there are too few different pairs."""
    if len(pairs) < FEWEST_PAIRS:
        return None
    rows = np.sort(np.random.default_rng(0).permutation(pairs)[:_SAMPLED_PAIRS])
    sample = fingerprints.take(rows)
    images, texts = random_pairings(image_ids(sample), text_ids(sample))
    if len(images) < 2:
        return None
    embeddings = embedding_matrices(store.rows_at(rows, EMBEDDINGS), store.width, np.float32)
    return fit_anchored(cosines, _cosines(embeddings["image"][images], embeddings["text"][texts]))


def _cosines(images: np.ndarray, texts: np.ndarray) -> np.ndarray:
    return np.einsum("nd,nd->n", images, texts)


def audit_page(store: Store, audit: Audit) -> bytes:
    plots = Plots()
    pairs = np.flatnonzero(~np.isnan(audit.mismatch_probability))
    if audit.mixture:
        plots.mixture(audit.similarity[pairs], audit.mixture, _FLAGGED_FROM)
    group_sizes = np.bincount(audit.groups)[audit.groups]

    def examples(order: np.ndarray, n: int) -> list[dict[str, Any]]:
        rows = first_of_each_group(order, audit.groups, n)
        posts = example_posts(store, rows)
        for row, post in zip(rows, posts):
            post["similarity"] = as_json_number(audit.similarity[row])
            post["mismatch_probability"] = as_json_number(audit.mismatch_probability[row])
            post["copies"] = int(group_sizes[row]) - 1
        return posts

    worst_first = pairs[np.argsort(audit.similarity[pairs])]
    most_copied_first = np.argsort(-group_sizes, kind="stable")[: (group_sizes > 1).sum()]
    shown = {
        "Worst pairs": examples(worst_first, _PAIRS_SHOWN),
        "Largest duplicate groups": examples(most_copied_first, _GROUPS_SHOWN),
    }
    fitted = audit.mixture is not None
    return render(__package__, "audit.html", summary=audit.summary(), fitted=fitted, plots=plots, examples=shown)
