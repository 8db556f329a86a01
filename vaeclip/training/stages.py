"""Train one network of the ensemble: the matcher and the style VAE, then the fusion and the classifier."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vaeclip import storage
from vaeclip.model import losses
from vaeclip.model.calibration import absence_blind, form_of
from vaeclip.model.ensemble import Ensemble
from vaeclip.model.matcher import SCALE, Matcher
from vaeclip.model.network import Network, is_present
from vaeclip.model.style import STYLE_WIDTH, StyleVae
from vaeclip.papers.batch_rng import BatchRng
from vaeclip.settings import EvidenceSettings, MatcherSettings, ModelSettings, StyleSettings
from vaeclip.training.data import Posts, take
from vaeclip.training.loop import Loop, Record, Stage, Tensors
from vaeclip.training.matching import Matching, draw

_ROWS_AT_ONCE = 512
_PAIRS_FOR_MIXTURE = 50_000
Terms = Callable[[Tensors, BatchRng | None], Tensors]  # a batch -> each loss of each of its posts


@dataclass
class FoldTrainer:
    """One network, with the positions in `posts` that it trains and validates on."""

    ensemble: Ensemble
    fold: int
    posts: Posts
    train: np.ndarray
    val: np.ndarray
    weights: np.ndarray  # of every post
    prior: np.ndarray
    seed: int
    key: str  # of the data
    loop: Loop

    def __post_init__(self) -> None:
        self.settings, selection = self.ensemble.settings, self.posts.selection
        self.network: Network = self.ensemble.networks[self.fold]
        self.labels = torch.from_numpy(selection.labels)
        self.has_image = (selection.image_ids >= 0) & (self.settings.modalities != "text")
        self.has_text = (selection.text_ids >= 0) & (self.settings.modalities != "image")

    def fit(self) -> list[Record]:
        self.network.to(self.loop.team.device)
        history = self._fit_matcher(self.network.matcher) if self.network.matcher else []
        if self.network.style:
            history += self._fit_style(self.network.style)
        if self.ensemble.classes:
            history += self._fit_classifier()
        self.network.cpu()
        return history

    def embeddings(self, rows: Tensor | np.ndarray) -> tuple[Tensor, Tensor]:
        return self.ensemble.visible(*self.posts.embeddings(rows, self.loop.team.device))

    def _fit_matcher(self, matcher: Matcher) -> list[Record]:
        """Posts known to be fake are evidence for the detector, and only noise to the matcher."""
        selection, device = self.posts.selection, self.loop.team.device
        paired = self.has_image & self.has_text
        train, val = (rows[paired[rows] & (selection.labels[rows] == 0)] for rows in (self.train, self.val))
        matching = Matching(
            lambda rows: matcher.image(take(self.posts.images, rows, device)),
            lambda rows: matcher.text(take(self.posts.texts, rows, device)),
            selection.image_ids,
            selection.text_ids,
            train,
            val,
            SCALE,
            self.settings,
            self.loop.team,
            chance=self.weights[train] if self.ensemble.classes else None,
        )
        history = []
        if len(train) > 1 and len(val):
            key = self._key("matcher", self.settings.only(MatcherSettings))
            parameters: Tensors = dict(matcher.named_parameters())
            history = self.loop.fit(matching.stage(self.fold, key, parameters, self.seed, not self.ensemble.classes))
        rows = self.train[paired[self.train]]
        rows = draw(rows, self.weights[rows] if self.ensemble.classes else None, torch.Generator().manual_seed(0))[
            :_PAIRS_FOR_MIXTURE
        ]
        if len(rows):
            matcher.mixture.copy_(torch.tensor(matching.mixture(rows, *matching.vectors(rows))[0]))
        return history

    def _fit_style(self, style: StyleVae) -> list[Record]:
        def terms(batch: Tensors, noise: BatchRng | None) -> Tensors:
            texts = self.network.standardised(take(self.posts.texts, batch["posts"], self.loop.team.device), 1)
            found = style.losses(texts, self.labels[batch["posts"]].to(texts.device), noise)
            return {"loss": found["reconstruction"] + self.settings.kl_weight * found["kl"] + found["label"]} | found

        train, val = (rows[self.has_text[rows]] for rows in (self.train, self.val))
        if not len(train):
            return []
        chosen = (
            self.settings.only(StyleSettings),
            [getattr(self.settings, name) for name in ("standardise", "batch_size", "learning_rate", "patience")],
        )
        stage = self._stage(
            "style",
            self._key("style", chosen),
            dict(style.named_parameters()),
            terms,
            self.settings.style_epochs,
            lambda generator: self._as_they_are(draw(train, self.weights[train], generator), weighted=False),
            self._as_they_are(val if len(val) else train, weighted=True),
        )
        return self.loop.fit(stage)

    def _fit_classifier(self) -> list[Record]:
        network, settings = self.network, self.settings
        # Filled in place: blocks kept for joining would each pin the heap that computing them had freed.
        styles = torch.zeros(len(self.labels), STYLE_WIDTH, device=self.loop.team.device)
        for rows in blocks(np.arange(len(self.labels))):
            styles[rows] = network.style_of(self.embeddings(rows)[1])

        def terms(batch: Tensors, noise: BatchRng | None) -> Tensors:
            images, texts = self.embeddings(batch["posts"])
            labels, shown = self.labels[batch["posts"]].to(images.device), batch["shown"].to(images.device)
            images, texts = images * shown[:, :1], texts * shown[:, 1:]
            seen, _, _ = network(images, texts, styles[batch["posts"]])
            label = losses.label_loss(network.fuse(seen, noise).logits, labels)
            paired = (is_present(images) & is_present(texts)).flatten()
            similarity = losses.similarity_loss(network.similarity_logit(seen), labels == 0) * paired
            return {"loss": label + settings.similarity_weight * similarity, "label": label, "similarity": similarity}

        def plan(generator: torch.Generator) -> Tensors:
            batch = self._as_they_are(draw(self.train, self.weights[self.train], generator), weighted=False)
            if settings.modality_dropout:
                shown, luck = batch["shown"], torch.rand(len(batch["posts"]), generator=generator)
                hidden = shown.all(1) & (luck < settings.modality_dropout)
                shown[hidden, (luck[hidden] > settings.modality_dropout * 2 / 3).long()] = False
                forms, labels = form_of(*shown.T).numpy(), self.labels[batch["posts"]].numpy()
                batch["weights"] = torch.from_numpy(absence_blind(forms, labels, batch["weights"].numpy(), self.prior))
            return batch

        key = self._key("classifier", settings.only(ModelSettings))
        val = self._as_they_are(self.val, weighted=True)
        return self.loop.fit(
            self._stage("classifier", key, network.stage_two_parameters(), terms, settings.epochs, plan, val)
        )

    def _as_they_are(self, rows: np.ndarray, weighted: bool) -> Tensors:
        return {
            "posts": torch.from_numpy(rows),
            "shown": torch.from_numpy(np.stack([self.has_image[rows], self.has_text[rows]], axis=1)),
            "weights": torch.from_numpy(self.weights[rows]) if weighted else torch.ones(len(rows)),
        }

    def _stage(
        self,
        name: str,
        key: str,
        parameters: Tensors,
        terms: Terms,
        epochs: int,
        plan: Callable[[torch.Generator], Tensors],
        val: Tensors,
    ) -> Stage:
        team, settings = self.loop.team, self.settings

        def my_sums(batch: Tensors, noise: BatchRng | None) -> Tensors:
            mine = {name: values[team.share(len(values))] for name, values in batch.items()}
            return {name: values @ mine["weights"].to(values) for name, values in terms(mine, noise).items()}

        def step(batch: Tensors, noise: BatchRng, _: torch.optim.Optimizer) -> Tensors:
            return {name: total / noise.batch_size for name, total in my_sums(batch, noise).items()}

        def validate() -> dict[str, float]:
            parts = (
                {name: values[rows] for name, values in val.items()} for rows in blocks(np.arange(len(val["posts"])))
            )
            total = team.sum(
                torch.tensor([my_sums(part, None)["label"].item() for part in parts]).sum().to(team.device)
            )
            return {"validation": total.item() / val["weights"].sum().item()}

        return Stage(
            name,
            self.fold,
            key,
            parameters,
            plan,
            step,
            validate,
            epochs,
            settings.batch_size,
            settings.learning_rate,
            settings.patience,
            self.seed,
        )

    def _key(self, stage: str, settings: object) -> str:
        return storage.digest(self.key, self.seed, self.fold, stage, settings, self.settings.only(EvidenceSettings))


def blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
