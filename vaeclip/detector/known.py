"""All that is known when posts are scored: what the model remembers, `--labels`, and matches with `--known`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.copies.identity import row_identity
from vaeclip.copies.relations import RELATION_NAMES, Relation
from vaeclip.detector.card import POSTS, SavedModel
from vaeclip.evidence.known import NO_LINKS, Links, Memory, Weights
from vaeclip.evidence.settings import Agreement
from vaeclip.features.fingerprints import LOOKUP_COLUMNS
from vaeclip.store.parts import read_table

MEMORY_COLUMNS = ["id", "key", "post", "number", *LOOKUP_COLUMNS]
_SAVED_COLUMNS = ["id", "key", "post", "label", "side", *LOOKUP_COLUMNS]
MATCH_COLUMNS = ["key", "known_id", "known_label", "confirmed", "relation", "known_text", "known_image"]


@dataclass(frozen=True)
class KnownPosts:
    memory: Memory | None
    weights: Weights
    labelled: pa.Table | None = None  # the `key`, `id` and class `number` of each of this store's verdicts

    @classmethod
    def load(cls, model: SavedModel, verdicts: pa.Table | None = None, prior: np.ndarray | None = None) -> "KnownPosts":
        """`verdicts` are labelled posts of the store that is scored, with the `MEMORY_COLUMNS`."""
        card = model.card
        tables, weights = [], Weights(card.agreement or {})
        if card.agreement is not None:
            tables.append(_remembered(read_table(model.output, POSTS, _SAVED_COLUMNS), card.classes))
        if verdicts is None or prior is None:
            return cls(Memory(tables[0]) if tables else None, weights)

        is_new = np.ones(len(verdicts), dtype=bool)
        if tables:  # a post that has been labelled again is remembered with its new label alone
            again, earlier = row_identity(verdicts).combine_chunks(), row_identity(tables[0]).combine_chunks()
            is_new = ~pc.is_in(again, earlier).to_numpy(zero_copy_only=False)
            tables = [tables[0].filter(pc.invert(pc.is_in(earlier, again)))]
        memory = Memory(pa.concat_tables([verdicts.select(MEMORY_COLUMNS), *tables], promote_options="permissive"))
        labelled = verdicts.select(["key", "id", "number"])
        return cls(memory, weights.plus(memory.agreement(np.flatnonzero(is_new), prior)), labelled)

    def links(self, posts: pa.Table) -> Links:
        """`posts` need the `LOOKUP_COLUMNS` if there is a memory, and `key` if there are verdicts."""
        if self.memory is None:
            return NO_LINKS
        links = self.memory.links(posts, self.weights)
        if self.labelled is None:
            return links
        keys = posts["key"].combine_chunks()
        own = self.labelled.filter(pc.is_in(self.labelled["key"], keys))
        return Links.join(links, self._links(own, keys, np.full(len(own), Relation.ITSELF, np.int8)))

    def links_of_matches(self, matches: pa.Table, keys: pa.Array, class_of: dict[str | None, int]) -> Links:
        """From the confirmed matches of the posts with these `keys`. `class_of` leaves out labels that say nothing."""
        matches = matches.filter(matches["confirmed"])
        numbers = pa.array([class_of.get(label) for label in matches["known_label"].to_pylist()], pa.int64())
        matches = matches.append_column("number", numbers).filter(numbers.is_valid())
        relations = pc.index_in(matches["relation"], pa.array(RELATION_NAMES)).to_numpy().astype(np.int8)
        items = matches.select(["key", "known_id", "number"]).rename_columns(["key", "id", "number"])
        links = self._links(items, keys, relations)
        # A known item that has both an image and a text may be wrong only in putting the two together.
        is_pair = pc.and_(matches["known_text"].is_valid(), matches["known_image"].is_valid())
        is_whole = (relations == Relation.CLAIM) | ~is_pair.to_numpy(zero_copy_only=False)
        return links._replace(weights=self.weights.of_outside_items(relations, links.labels, is_whole))

    def _links(self, items: pa.Table, keys: pa.Array, relations: np.ndarray) -> Links:
        posts, labels = pc.index_in(items["key"], keys).to_numpy().astype(np.int64), items["number"].to_numpy()
        return Links(posts, relations, labels, self.weights(relations, labels), items["id"].to_numpy())


def measure_agreement(selected: pa.Table, classes: list[str], prior: np.ndarray) -> dict[str, Agreement]:
    """Among the posts that a model will remember. `selected` is its posts.parquet."""
    posts = _remembered(selected, classes)
    return Memory(posts).agreement(np.arange(len(posts)), prior)


def is_remembered(model: SavedModel, posts: pa.Table) -> np.ndarray:
    """Whether each post is in any way a copy of one that the model remembers."""
    memory, found = KnownPosts.load(model).memory, np.zeros(len(posts), dtype=bool)
    if memory:
        found[memory.copies(posts)[0]] = True
    return found


def _remembered(selected: pa.Table, classes: list[str]) -> pa.Table:
    """Never the test posts, or `evaluate` would look up its own answers."""
    posts = selected.filter(pc.not_equal(selected["side"], "test"))
    numbers = pc.index_in(posts["label"], pa.array(classes)).cast(pa.int64())
    return posts.append_column("number", numbers).select(MEMORY_COLUMNS)
