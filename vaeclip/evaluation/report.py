"""What every model's report.html has: example posts, and plots of its matcher and of its training."""

from typing import Any

import numpy as np

from vaeclip.copies.duplicates import first_of_each_group
from vaeclip.copies.neighbours import nearest_codes
from vaeclip.detector.api import Detector
from vaeclip.evaluation.figures import Plots
from vaeclip.evaluation.pages import example_posts, render
from vaeclip.evaluation.unseen import UnseenPosts
from vaeclip.features.batch import MODALITIES
from vaeclip.features.fingerprints import FINGERPRINTS, SIGN_BITS
from vaeclip.store.columns import binary_matrix

_EXAMPLES = 10


class Report:
    def __init__(self, posts: UnseenPosts, detector: Detector, labels: np.ndarray | None = None) -> None:
        self.posts, self.detector, self.labels = posts, detector, labels
        self.plots = Plots()
        self.examples: dict[str, list[dict[str, Any]]] = {}

    def add_examples(self, title: str, order: np.ndarray) -> None:
        """Show the first posts in `order`, one for each duplicate group."""
        chosen = first_of_each_group(order, self.posts.groups, _EXAMPLES)
        self.examples[title] = self._describe(chosen) if len(chosen) else []

    def render(self, template: str, similarity: np.ndarray, **values: Any) -> bytes:
        """`similarity` is NaN for a post that is not a pair."""
        card, matcher = self.detector.card, self.detector.model.matcher
        cosines = similarity[~np.isnan(similarity)]
        if matcher and len(cosines):
            self.plots.mixture(cosines, matcher.fitted_mixture(), card.settings.gmm_threshold)
        self.plots.training(card.history)
        return render(__package__, template, card=card, plots=self.plots, examples=self.examples, **values)

    def _describe(self, chosen: np.ndarray) -> list[dict[str, Any]]:
        store, groups, detector = self.posts.store, self.posts.groups, self.detector
        rows = self.posts.rows[chosen]
        scores = detector.score(store.rows_at(rows, detector.columns, detector.column_groups)).to_pylist()
        copies = np.bincount(groups)[groups[chosen]] - 1
        examples = [
            post | score | {"copies": int(count)}
            for post, score, count in zip(example_posts(store, rows), scores, copies)
        ]
        if self.labels is not None:
            for example, label, nearest in zip(examples, self.labels[chosen], self._nearest_training_posts(rows)):
                example.update(label=detector.classes[label], nearest=nearest)
        return examples

    def _nearest_training_posts(self, rows: np.ndarray) -> list[list[dict[str, Any]]]:
        """For each post, the training post with the closest image and the one with the closest text."""
        training = self.posts.training_posts
        bits = self.posts.store.rows_at(rows, [f"{modality}_bits" for modality in MODALITIES], [FINGERPRINTS])
        found: list[list[dict[str, Any]]] = [[] for _ in rows]
        for modality in MODALITIES:
            positions, queries = binary_matrix(bits[f"{modality}_bits"])
            candidates, codes = binary_matrix(training[f"{modality}_bits"])
            if not len(positions) or not len(candidates):
                continue
            distances, nearest = (values[:, 0] for values in nearest_codes(queries, codes, 1))
            neighbours = training.select(["id", "label", "excerpt"]).take(candidates[nearest]).to_pylist()
            cosines = np.cos(np.pi * distances / SIGN_BITS)
            for position, cosine, neighbour in zip(positions, cosines, neighbours):
                found[position].append(neighbour | {"by": modality, "cosine": float(cosine)})
        return found
