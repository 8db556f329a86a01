"""Mismatch probabilities and duplicate groups for a whole store, with no labels and no model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from vaeclip.copies import fingerprints
from vaeclip.copies.duplicates import duplicate_groups
from vaeclip.evaluation.figures import Plots
from vaeclip.evaluation.pages import example_posts, one_a_group, render
from vaeclip.papers.mixture import Mixture, fit_anchored, random_pairings
from vaeclip.store.parts import EMBEDDINGS, Store, embedding_matrix, present
from vaeclip.threads import map_on_cores

FEWEST_PAIRS = 10
_SAMPLED_PAIRS = 4096
_SHOWN = 40


@dataclass(frozen=True)
class Audit:
    similarity: np.ndarray  # NaN for a post that is not a pair
    mismatch_probability: np.ndarray
    groups: np.ndarray
    mixture: Mixture | None

    def summary(self) -> dict[str, int]:
        sizes = np.bincount(self.groups)
        return {
            "posts": len(self.groups),
            "pairs": int((~np.isnan(self.similarity)).sum()),
            "flagged": int((self.mismatch_probability >= 0.5).sum()),
            "duplicate_groups": int((sizes > 1).sum()),
            "posts_in_duplicate_groups": int(sizes[sizes > 1].sum()),
        }


def audit_store(store: Store, advance: Callable[[int], None]) -> Audit:
    def read(part: pa.Table) -> tuple[np.ndarray, pa.Table]:
        images, texts = (embedding_matrix(part[name], store.width, np.float32) for name in EMBEDDINGS)
        paired = present(part["image_embedding"]) & present(part["text_embedding"])
        prints = fingerprints.fingerprints(part, store.width).drop_columns("post")
        advance(len(part))
        return np.where(paired, np.einsum("nd,nd->n", images, texts), np.nan), prints

    cosines, prints = zip(*map_on_cores(read, store.scan([*fingerprints.NEEDS, "text_embedding"])))
    similarity, posts = np.concatenate(cosines), pa.concat_tables(prints)
    pairs, mixture, probability = np.flatnonzero(~np.isnan(similarity)), None, np.full_like(similarity, np.nan)
    if len(pairs) >= FEWEST_PAIRS:
        some = np.sort(np.random.default_rng(0).permutation(pairs)[:_SAMPLED_PAIRS])
        sample, known = store.rows_at(some, EMBEDDINGS), posts.take(some)
        images, texts = (embedding_matrix(sample[name], store.width, np.float32) for name in EMBEDDINGS)
        first, second = random_pairings(fingerprints.image_ids(known), fingerprints.codes(known["text_hash"]))
        if len(first) > 1:
            mixture = fit_anchored(similarity[pairs], np.einsum("nd,nd->n", images[first], texts[second]))
            probability[pairs] = 1 - mixture.clean_probability(similarity[pairs])
    return Audit(similarity, probability, duplicate_groups(posts), mixture)


def audit_page(store: Store, audit: Audit) -> bytes:
    plots, sizes = Plots(), np.bincount(audit.groups)[audit.groups]
    pairs = np.flatnonzero(~np.isnan(audit.mismatch_probability))
    if audit.mixture:
        plots.mixture(audit.similarity[pairs], audit.mixture, 0.5)
    chosen = {
        "Worst pairs": one_a_group(pairs[np.argsort(audit.similarity[pairs])], audit.groups, _SHOWN),
        "Largest duplicate groups": one_a_group(
            np.argsort(-sizes, kind="stable")[: (sizes > 1).sum()], audit.groups, _SHOWN // 4
        ),
    }
    examples = {
        title: [
            post
            | {
                name: None if np.isnan(value := getattr(audit, name)[row]) else value
                for name in ("similarity", "mismatch_probability")
            }
            | {"copies": int(sizes[row]) - 1}
            for row, post in zip(rows, example_posts(store, rows))
        ]
        for title, rows in chosen.items()
    }
    return render(
        "audit.html", summary=audit.summary(), fitted=audit.mixture is not None, plots=plots, examples=examples
    )
