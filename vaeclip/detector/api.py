"""`Detector`: a model with its card. Load one, and score posts in this process."""

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import safetensors.torch
from torch import Tensor

from vaeclip import storage
from vaeclip.detector import migrations
from vaeclip.detector.card import CARD, WEIGHTS, ModelCard, SavedModel
from vaeclip.detector.known import KnownPosts
from vaeclip.detector.models import Classifier, MatcherOnly, Model
from vaeclip.detector.settings import LoadSettings, VerdictSettings
from vaeclip.errors import DamagedFile
from vaeclip.evidence.known import NO_LINKS, Links, Weights
from vaeclip.features.batch import BATCH_COLUMNS, Batch
from vaeclip.features.fingerprints import FINGERPRINTS, LOOKUP_COLUMNS
from vaeclip.store.column_groups import ColumnGroup, columns_of, with_group_columns

if TYPE_CHECKING:
    import pandas as pd

    from vaeclip.features.in_memory import InMemoryEncoder

_ROWS_AT_ONCE = 512


class Detector:
    def __init__(self, model: Model, card: ModelCard) -> None:
        self.model, self.card = model, card
        self.known = KnownPosts(None, Weights({}))
        self._encoder: InMemoryEncoder | None = None
        self._encoder_lock = threading.Lock()

    @classmethod
    def load(
        cls,
        path: storage.PathLike,
        encoder: storage.PathLike | None = None,
        allow_fusion: str | Sequence[str] = (),
        allow_evidence: str | Sequence[str] = (),
    ) -> "Detector":
        """`encoder` says where the model's encoder is now, if it has moved. It is loaded by the first `predict`.

        `allow_fusion` and `allow_evidence` name, as module:Class, the custom classes that the model may import.
        """
        allowed = LoadSettings.of({"allow_fusion": allow_fusion, "allow_evidence": allow_evidence})
        detector = cls.from_saved(SavedModel.open(storage.absolute(path), allowed))
        if encoder:
            moved = detector.card.encoder.model_copy(update={"name": os.fspath(encoder)})
            detector.card = detector.card.model_copy(update={"encoder": moved})
        return detector

    @classmethod
    def from_saved(cls, saved: SavedModel, verdicts: pa.Table | None = None) -> "Detector":
        """`verdicts` are labelled posts to remember besides the model's own. See `KnownPosts.load`."""
        card = migrations.upgrade_card(saved.card)
        model: Model
        if card.is_matcher_only:
            model = MatcherOnly(card.encoder.width)
        else:
            model = Classifier(card.encoder.width, card.classes, card.sources, card.settings)
        model.load_state_dict(migrations.upgrade_model(saved.card, read_weights(saved, WEIGHTS)))
        detector = cls(model.eval(), card)
        if isinstance(model, Classifier):
            detector.known = KnownPosts.load(saved, verdicts, model.calibrator.prior.numpy())
        return detector

    def save(self, folder: str) -> None:
        storage.write(f"{folder}/{WEIGHTS}", safetensors.torch.save(self.model.state_dict()))
        storage.write_json(f"{folder}/{CARD}", self.card.model_dump())

    @property
    def classes(self) -> list[str]:
        """The real class comes first. A model trained on unlabelled pairs has none."""
        return self.card.classes

    @property
    def column_groups(self) -> list[ColumnGroup]:
        return [*self.model.column_groups, *([FINGERPRINTS] if self.known.memory else [])]

    @property
    def columns(self) -> list[str]:
        """What `score` reads of a store and of its `column_groups`."""
        to_look_up = LOOKUP_COLUMNS if self.known.memory else []
        return list(dict.fromkeys(["status", *BATCH_COLUMNS, *columns_of(self.model.column_groups), *to_look_up]))

    def predict(
        self,
        texts: "Sequence[str | None] | pd.DataFrame | None",
        images: Sequence[Any] | None = None,
        *,
        prevalence: float | None = None,
        threshold: float | None = None,
    ) -> "pd.DataFrame":
        """One row of scores a post. A post's image is None, a path, bytes, a PIL image, or a list of those.

        In place of the two lists, `texts` may be a DataFrame with a column of texts, of images or both. The scores
        then have its index.
        """
        verdict = VerdictSettings.of({"prevalence": prevalence, "threshold": threshold})
        scores = pa.concat_tables(self.score(posts, verdict) for posts in self._embed(texts, images)).to_pandas()
        return scores.set_axis(texts.index) if isinstance(texts, type(scores)) else scores

    def features(
        self, texts: "Sequence[str | None] | pd.DataFrame | None", images: Sequence[Any] | None = None, *, fold: int = 0
    ) -> dict[str, np.ndarray]:
        """The `style`, `semantic` and `fused` vectors of each post, from the network of one fold."""
        return self.model.features(self.batch(pa.concat_tables(self._embed(texts, images))), fold)

    def batch(self, posts: pa.Table) -> Batch:
        """Rows of a store as a batch. Columns of the model's column groups are computed if they are not among them."""
        return Batch.from_table(with_group_columns(posts, self.model.column_groups), self.card.encoder.width)

    def score(self, posts: pa.Table, verdict: VerdictSettings | None = None, matched: Links = NO_LINKS) -> pa.Table:
        """Scores for rows of a store. `matched` links them to known items from outside."""
        verdict = verdict or VerdictSettings.of({})
        if self.known.memory and not set(LOOKUP_COLUMNS) <= set(posts.column_names):
            posts = with_group_columns(posts, [FINGERPRINTS])
        links = Links.join(self.known.links(posts), matched)
        blocks = []
        for start in range(0, len(posts) or 1, _ROWS_AT_ONCE):
            batch = self.batch(posts.slice(start, _ROWS_AT_ONCE))
            blocks.append(pa.table(self.model.score(batch, verdict, links.between(start, start + len(batch)))))
        return pa.concat_tables(blocks).append_column("status", posts["status"])

    def _embed(self, texts: Any, images: Any) -> list[pa.Table]:
        from vaeclip.features.in_memory import InMemoryEncoder, as_posts

        posts, encoder = as_posts(texts, images), self.card.encoder
        with self._encoder_lock:
            self._encoder = self._encoder or InMemoryEncoder(encoder.name, encoder.weights, encoder.precision)
            return self._encoder(posts)


def read_weights(saved: SavedModel, name: str) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(saved.output.read(name))
    except safetensors.SafetensorError as error:
        raise DamagedFile.at(f"{saved.url}/{name}", error) from None
