"""Known items as evidence: posts that the model remembers, new verdicts, and debunks from outside.

The calibrator does not weigh this source. Its folds keep copies together, so no held-out post would have one to learn
from, and a verdict must hold whatever the other sources or `--prevalence` say. A post's probabilities become

    (1 - weight) * the model's + weight * the known items' verdict

where the weight is how often such copies agree. A post with no known copy keeps the model's exactly.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from vaeclip.copies.lookup import FingerprintIndex, Fingerprints
from vaeclip.copies.relations import KINDS, RELATION_NAMES, Relation
from vaeclip.corpus.labels import REAL
from vaeclip.evidence.settings import Agreement

_SIDES = ("real", "not_real")
# The weight of a real and of a not-real item, until the user's labels have shown better.
_FIRST_WEIGHTS = {
    Relation.NONE: (0.0, 0.0),
    Relation.CLAIM: (0.0, 0.0),
    Relation.TEXT: (0.3, 0.6),
    Relation.IMAGE: (0.3, 0.6),
    Relation.EDITED: (0.8, 0.9),
    Relation.REPOST: (0.999, 0.999),
    Relation.IDENTICAL: (0.999, 0.999),
    Relation.ITSELF: (1.0, 1.0),
}
_LEARNED = (Relation.TEXT, Relation.IMAGE, Relation.EDITED)
_FIRST_WEIGHT_STORIES = 1.0  # how much `Agreement.possible` the first weights count for
_WHOLE_DEBUNK_WEIGHT = 0.9  # for a post that contains all of a debunked item, such as a photo or a claim
_CONFLICT_EVENNESS = 0.6  # how far the verdict of items that conflict is drawn toward even odds
_MOST_TO_MEASURE = 20_000
_ROWS_AT_ONCE = 2048


class Links(NamedTuple):
    """Each array has one entry a link from a post to a known item that has a label."""

    posts: np.ndarray
    relations: np.ndarray
    labels: np.ndarray  # a class's number, or `NOT_REAL`
    weights: np.ndarray
    ids: np.ndarray  # of the known items

    @classmethod
    def join(cls, *several: "Links") -> "Links":
        return cls(*map(np.concatenate, zip(*several)))

    def take(self, kept: np.ndarray) -> "Links":
        return Links(*(values[kept] for values in self))

    def between(self, start: int, stop: int) -> "Links":
        """Those of a run of posts, which are numbered from 0 again."""
        some = self.take((self.posts >= start) & (self.posts < stop))
        return some._replace(posts=some.posts - start)


NO_LINKS = Links(*(np.zeros(0, dtype) for dtype in (np.int64, np.int8, np.int64, np.float64, object)))


@dataclass(frozen=True)
class Weights:
    """How far a copy's label is believed, by its relation and by whether that label is the real class."""

    agreement: dict[str, Agreement]

    def __call__(self, relations: np.ndarray, labels: np.ndarray) -> np.ndarray:
        table = np.array([[self.of(relation, side) for side in range(2)] for relation in Relation])
        return table[relations, (labels != REAL).astype(int)]

    def of(self, relation: Relation, side: int) -> float:
        first = _FIRST_WEIGHTS[relation][side]
        if not (seen := self.agreement.get(_name(relation, side))):
            return first
        return max(0.0, (seen.gained + first * _FIRST_WEIGHT_STORIES) / (seen.possible + _FIRST_WEIGHT_STORIES))

    def of_outside_items(self, relations: np.ndarray, labels: np.ndarray, is_whole: np.ndarray) -> np.ndarray:
        """A true photo with another caption is the commonest fake. So a real item from outside clears only reposts."""
        weights = self(relations, labels)
        weights = np.where(is_whole, np.maximum(weights, _WHOLE_DEBUNK_WEIGHT), weights)
        return np.where((labels == REAL) & (relations < Relation.REPOST), 0.0, weights)

    def plus(self, more: dict[str, Agreement]) -> "Weights":
        none = Agreement(gained=0, possible=0)
        names = dict.fromkeys([*self.agreement, *more])
        return Weights({name: self.agreement.get(name, none) + more.get(name, none) for name in names})


class Memory:
    """Labelled posts, with their `id`, class `number` and `LOOKUP_COLUMNS`."""

    def __init__(self, posts: pa.Table) -> None:
        self.posts, self.ids = posts, posts["id"]
        self.labels = posts["number"].to_numpy()
        self.index = FingerprintIndex(Fingerprints(posts), self.labels)

    def links(self, posts: pa.Table, weights: Weights) -> Links:
        post, item, relations = self.copies(posts)
        labels = self.labels[item]
        return Links(post, relations, labels, weights(relations, labels), self.ids.take(item).to_numpy())

    def agreement(self, rows: np.ndarray, prior: np.ndarray) -> dict[str, Agreement]:
        """How often the posts in `rows` have the label of their partial copies here, beyond chance (Cohen's kappa)."""
        rows = rows[:: 1 + len(rows) // _MOST_TO_MEASURE]
        positions, item, relations = self.copies(self.posts.take(rows))
        post = rows[positions]

        agreement = {}
        for relation in _LEARNED:
            is_related = relations == relation
            copy, original = post[is_related], item[is_related]
            shares = _one_vote_a_story(copy, original)
            agrees, chance = self.labels[copy] == self.labels[original], prior[self.labels[original]]
            for side in range(2):
                on_side = shares * ((self.labels[original] != REAL) == side)
                if on_side.any():
                    gained, possible = on_side @ (agrees - chance), on_side @ (1 - chance)
                    agreement[_name(relation, side)] = Agreement(gained=gained, possible=possible)
        return agreement

    def copies(self, posts: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each pair of a post and a remembered copy of it: the two rows, and their relation."""
        found = []
        for start in range(0, len(posts) or 1, _ROWS_AT_ONCE):
            pairs = self.index.compare(Fingerprints(posts.slice(start, _ROWS_AT_ONCE)))
            relations = pairs.relations
            is_copy = relations != Relation.NONE
            found.append((start + pairs.posts[is_copy], pairs.items[is_copy], relations[is_copy]))
        post, item, relations = map(np.concatenate, zip(*found))
        return post, item, relations


class Verdicts(NamedTuple):
    """What the known items say of B posts."""

    probabilities: np.ndarray  # [B, C]: the model's, moved toward the known items' labels
    is_labelled: np.ndarray  # whether the post itself has a label
    ids: pa.Array  # of the item that counts most, or null
    kinds: pa.Array


def apply_links(probabilities: np.ndarray, links: Links) -> Verdicts:
    """Only a post's closest links count. Those by its image, by its text and by its claim are equally close."""
    size, classes = probabilities.shape
    closeness = np.maximum(links.relations, Relation.IMAGE)
    closest = np.zeros(size, closeness.dtype)
    np.maximum.at(closest, links.posts, closeness)
    links = links.take(closeness == closest[links.posts])

    votes = np.zeros((size, classes + 1))  # the last column is for `NOT_REAL`
    np.add.at(votes, (links.posts, links.labels), 1)
    others = probabilities[:, 1:].astype(np.float64) + 1e-12
    others /= others.sum(1, keepdims=True)  # how the model divides the classes that are not real
    shares = votes[:, :-1] + votes[:, -1:] * np.pad(others, ((0, 0), (1, 0)))
    shares /= votes.sum(1, keepdims=True).clip(1)

    # Among equal weights, the item to name is the first that has the commonest label.
    order = np.lexsort((-votes[links.posts, links.labels], -links.relations, -links.weights, links.posts))
    best = links.take(order[np.unique(links.posts[order], return_index=True)[1]])
    weights = np.zeros(size)
    weights[best.posts] = best.weights

    # Items that conflict give no confident verdict. If they share only a part, such as a logo, they also count less.
    sides = np.hstack([np.ones((size, 1)), others]) / 2
    is_disputed = (shares[:, REAL] > 0) & (shares[:, REAL] < 1)
    verdicts = np.where(is_disputed[:, None], _CONFLICT_EVENNESS * sides + (1 - _CONFLICT_EVENNESS) * shares, shares)
    weights *= np.where(closest < Relation.EDITED, np.abs(2 * shares[:, REAL] - 1), 1)

    moved = (1 - weights[:, None]) * probabilities + weights[:, None] * verdicts
    position = np.full(size, -1)
    position[best.posts] = np.arange(len(best.posts))
    positions = pa.array(position, mask=position < 0)
    return Verdicts(
        probabilities=moved.astype(probabilities.dtype),
        is_labelled=closest == Relation.ITSELF,
        ids=pa.array(best.ids, pa.string()).take(positions),
        kinds=pa.array(KINDS, pa.string()).take(best.relations).take(positions),
    )


def _one_vote_a_story(copies: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """A weight for each link. A post's links share one vote, and so do all the posts that have one first original."""
    posts, link_post, links_a_post = np.unique(copies, return_inverse=True, return_counts=True)
    story = posts.copy()
    np.minimum.at(story, link_post, originals)
    _, post_story, posts_a_story = np.unique(story, return_inverse=True, return_counts=True)
    return 1 / (links_a_post * posts_a_story[post_story])[link_post]


def _name(relation: Relation, side: int) -> str:
    return f"{RELATION_NAMES[relation]} {_SIDES[side]}"
