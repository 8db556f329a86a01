"""A saved model: load it, and score posts in this process."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from vaeclip import storage
from vaeclip.errors import DamagedFile, VaeclipError
from vaeclip.model.ensemble import Ensemble, Verdicts
from vaeclip.model.network import PARTS
from vaeclip.plugins import refuse_unallowed_fusion
from vaeclip.settings import LoadSettings, ModelSettings, VerdictSettings
from vaeclip.store.outputs import Output
from vaeclip.store.parts import EMBEDDINGS, embedding_matrix, present

if TYPE_CHECKING:
    import pandas as pd

    from vaeclip.features.in_memory import InMemoryEncoder

NEEDS = ["text", "status", *EMBEDDINGS]
_ROWS_AT_ONCE = 512


@dataclass
class Detector:
    ensemble: Ensemble
    card: dict[str, Any]  # model.json: classes, settings, the encoder, and the record of training
    _encoder: "InMemoryEncoder | None" = field(default=None, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    @classmethod
    def load(
        cls, path: storage.PathLike, encoder: storage.PathLike | None = None, allow_fusion: str | Sequence[str] = ()
    ) -> "Detector":
        """`encoder` says where the model's encoder is now, if it has moved. It is loaded by the first `predict`.

        `allow_fusion` names, as module:Class, the custom fusions that the model may import.
        """
        model = Output.open(storage.absolute(path), "model")
        card = model.read_json("model.json")
        settings = ModelSettings(**card["settings"])
        refuse_unallowed_fusion(
            settings.fusion, LoadSettings.of({"allow_fusion": allow_fusion}).allow_fusion, model.url
        )
        try:
            weights = safetensors.torch.load(model.read("weights.safetensors"))
        except safetensors.SafetensorError as error:
            raise DamagedFile.at(f"{model.url}/weights.safetensors", error) from None
        ensemble = Ensemble(card["encoder"]["width"], len(card["classes"]), settings)
        ensemble.load_state_dict(weights)
        if encoder:
            card["encoder"]["name"] = os.fspath(encoder)
        return cls(ensemble.eval(), card)

    def save(self, url: str) -> None:
        storage.write(f"{url}/weights.safetensors", safetensors.torch.save(self.ensemble.state_dict()))
        storage.write_json(f"{url}/model.json", self.card)

    @property
    def classes(self) -> list[str]:
        """The real class comes first. A model trained on unlabelled pairs has none."""
        return self.card["classes"]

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
        """The `style`, `semantic` and `fused` vectors of each post, from one network of the ensemble."""
        return self.stored_features(pa.concat_tables(self._embed(texts, images)), fold)

    @torch.inference_mode()
    def stored_features(self, posts: pa.Table, fold: int = 0) -> dict[str, np.ndarray]:
        """`features` for rows of a store."""
        if not self.classes:
            raise VaeclipError("This model was trained on unlabelled pairs, so it has only a matcher and no features.")
        network = self.ensemble.networks[fold]
        images, texts = self.ensemble.visible(*self.embeddings(posts))
        seen, _, _ = network(images, texts, network.style_of(texts))
        fused = network.fuse(seen)
        return {"style": seen.style.numpy(), "semantic": fused.semantic.numpy(), "fused": fused.fused.numpy()}

    def embeddings(self, posts: pa.Table) -> tuple[torch.Tensor, torch.Tensor]:
        images, texts = (
            torch.from_numpy(embedding_matrix(posts[name], self.card["encoder"]["width"])).float()
            for name in EMBEDDINGS
        )
        return images, texts

    def score(self, posts: pa.Table, verdict: VerdictSettings | None = None) -> pa.Table:
        """Scores for rows of a store, which need the columns in `NEEDS`."""
        verdict = verdict or VerdictSettings.of({})
        blocks = (posts.slice(start, _ROWS_AT_ONCE) for start in range(0, len(posts) or 1, _ROWS_AT_ONCE))
        found = (self.ensemble(*self.embeddings(block), wording(block), verdict.prevalence) for block in blocks)
        verdicts = Verdicts(*map(torch.cat, zip(*found)))
        has_image, has_text = (present(posts[name]) for name in EMBEDDINGS)
        empty, unpaired = ~(has_image | has_text), ~(has_image & has_text)

        probabilities = verdicts.probabilities.numpy()
        columns = {"prediction": pa.nulls(len(posts), pa.string())}
        if self.classes:
            chosen = probabilities.argmax(1)
            if verdict.threshold is not None:
                chosen = np.where(1 - probabilities[:, 0] >= verdict.threshold, 1 + probabilities[:, 1:].argmax(1), 0)
            columns["prediction"] = pa.array(self.classes).take(pa.array(chosen, mask=empty))
        columns |= {f"p_{name}": pa.array(values, mask=empty) for name, values in zip(self.classes, probabilities.T)}
        for name in ("similarity", "mismatch_probability"):
            values = getattr(verdicts, name).numpy()
            columns[name] = pa.array(values, mask=unpaired | np.isnan(values))
        columns |= {
            f"reason_{part}": pa.array(values, mask=empty) for part, values in zip(PARTS, verdicts.reasons.numpy().T)
        }
        return pa.table(columns | {"status": posts["status"]})

    def _embed(self, texts: Any, images: Any) -> list[pa.Table]:
        from vaeclip.features.in_memory import InMemoryEncoder, as_posts

        posts = as_posts(texts, images)
        with self._lock:
            self._encoder = self._encoder or InMemoryEncoder(self.card["encoder"])
            return self._encoder(posts)


def wording(posts: pa.Table) -> list[str | None]:
    """The raw texts, without those that were refused."""
    return [text if used else None for text, used in zip(posts["text"].to_pylist(), present(posts["text_embedding"]))]
