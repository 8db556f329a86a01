"""Noise-robust matching, for any model that turns pairs into unit vectors: the matcher, or the encoder's own towers."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vaeclip.papers import retrieval
from vaeclip.papers import robust_matching as paper
from vaeclip.papers.batch_rng import BatchRng
from vaeclip.papers.matcher import SCALE, Matcher
from vaeclip.papers.mixture import Mixture, fit_anchored, random_pairings
from vaeclip.papers.settings import MatcherSettings
from vaeclip.training.checkpoints import Tensors
from vaeclip.training.fold import Fold
from vaeclip.training.key_library import key_pairs
from vaeclip.training.loop import optimizer_step
from vaeclip.training.process_group import ProcessGroup
from vaeclip.training.sampling import sample_epoch
from vaeclip.training.stage import Record, Stage

SMALLEST_CLEAN_SET = 8
LONGEST_EPOCH = 200_000  # pairs; each epoch of a larger corpus draws this many
MOST_TO_VALIDATE = 5_000
_PAIRS_FOR_MIXTURE = 50_000


@dataclass(frozen=True, kw_only=True)
class Matching:
    """Pairs are named by their positions in `ids`."""

    encode: Callable[[str, Tensor], Tensor]  # a modality and [B] positions of pairs -> [B, D] unit vectors
    ids: dict[str, np.ndarray]  # by modality: equal for equal images or texts
    train: np.ndarray
    val: np.ndarray
    scale: float  # the inverse temperature
    settings: MatcherSettings
    group: ProcessGroup
    weights: np.ndarray | None = None  # of the training pairs, for drawing an epoch
    rows_at_once: int = 4096

    def stage(self, *, fold: int, checkpoint_name: str, parameters: Tensors, seed: int, may_keep_start: bool) -> Stage:
        return Stage(
            name="matcher",
            fold=fold,
            checkpoint_name=checkpoint_name,
            parameters=parameters,
            plan_epoch=self.plan_epoch,
            losses=self.losses,
            validate=self.validate,
            epochs=self.settings.matcher_epochs,
            batch_size=self.settings.matcher_batch_size,
            learning_rate=self.settings.matcher_learning_rate,
            patience=self.settings.patience,
            seed=seed,
            cosine_decay=True,
            may_keep_start=may_keep_start,
        )

    def plan_epoch(self, generator: torch.Generator) -> Tensors:
        """An epoch's pairs with their weights and key pairs, from one GMM and one library for all workers."""
        rows = sample_epoch(self.train, self.weights, generator)[:LONGEST_EPOCH]
        if self.settings.pair_weights == "none" and not self.settings.key_library:
            return {"pairs": torch.from_numpy(rows), "weights": torch.ones(len(rows))}
        vectors = self.vectors(rows)
        return self.group.broadcast(lambda: self._weigh_pairs(rows, vectors))

    def losses(self, batch: Tensors, rng: BatchRng, optimizer: torch.optim.Optimizer) -> Tensors:
        """Every worker computes the loss of the whole batch, and so returns an equal share of it."""
        weights = batch["weights"].to(self.group.device)
        if self.settings.pair_weights == "look-ahead":
            weights = self.look_ahead(batch, optimizer)
        figures = {"pairs": paper.weighted_pair_loss(self._pair_losses(batch["pairs"]), weights)}
        if self.settings.key_library:
            figures["library"] = paper.library_loss(self._key_pair_losses(batch))
        figures["loss"] = paper.matching_loss(figures["pairs"], figures.get("library", 0.0))
        figures["weight"] = weights.mean()
        if "clean" in batch:
            figures["clean_share"] = batch["clean"].to(weights).mean()
        return {name: value / self.group.size for name, value in figures.items()}

    def look_ahead(self, batch: Tensors, optimizer: torch.optim.Optimizer) -> Tensor:
        """Each pair's influence factor. The paper's twin is this model after one unweighted step, which is undone."""
        parameters = optimizer.param_groups[0]["params"]
        saved_weights = [values.detach().clone() for values in parameters]
        saved_moments = copy.deepcopy(optimizer.state_dict())
        with torch.no_grad():
            before = self._key_pair_losses(batch)
        unweighted = self._pair_losses(batch["pairs"]).sum(0).mean()
        optimizer_step(self.group, optimizer, unweighted / self.group.size)
        with torch.no_grad():
            after = self._key_pair_losses(batch)
            for values, saved in zip(parameters, saved_weights):
                values.copy_(saved)
        optimizer.load_state_dict(saved_moments)
        return paper.influence_factor(paper.loss_ratio(before, after))

    def validate(self) -> dict[str, float]:
        rows = self.val[:MOST_TO_VALIDATE]
        ranks = retrieval.retrieval_ranks(self.vectors(rows), self._ids_of(rows))
        figures = {"validation": 1 - retrieval.reciprocal_rank(ranks), "recall_sum": retrieval.recall_sum(ranks)}
        return figures | {f"{direction}_r1": values["r1"] for direction, values in retrieval.recalls(ranks).items()}

    @torch.no_grad()
    def vectors(self, rows: np.ndarray) -> Tensors:
        """[N, D] float16, by modality. Each distinct image and text is encoded once, by one of the workers."""
        vectors = {}
        for modality, ids in self._ids_of(rows).items():
            _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
            blocks = torch.from_numpy(rows[first]).split(self.rows_at_once * self.group.size)
            vectors[modality] = torch.cat([self._encode(modality, block).half().cpu() for block in blocks])[inverse]
        return vectors

    def anchored_mixture(self, rows: np.ndarray, vectors: Tensors) -> tuple[Mixture, np.ndarray]:
        """The fitted mixture, and the pairs' cosines."""
        images, texts = vectors["image"], vectors["text"]
        cosines = _cosines(images, texts)
        first, second = random_pairings(self.ids["image"][rows], self.ids["text"][rows])
        return fit_anchored(cosines, _cosines(images[first], texts[second])), cosines

    def clean_probability(self, rows: np.ndarray, vectors: Tensors) -> np.ndarray:
        if self.settings.mixture == "anchored":
            mixture, cosines = self.anchored_mixture(rows, vectors)
            return mixture.clean_probability(cosines)
        # `rows` are in random order, so the pairs beside each one serve as its negatives.
        losses = []
        for block in np.array_split(np.arange(len(rows)), math.ceil(len(rows) / self.settings.matcher_batch_size)):
            block_vectors = {modality: values[block].float() for modality, values in vectors.items()}
            losses.append(self._info_nce(block_vectors, rows[block]).sum(0))
        return paper.clean_posterior(torch.cat(losses).numpy())

    def _weigh_pairs(self, rows: np.ndarray, vectors: Tensors) -> Tensors:
        settings = self.settings
        posterior = self.clean_probability(rows, vectors)
        is_clean = paper.clean_set(posterior, settings.gmm_threshold)
        if is_clean.sum() < SMALLEST_CLEAN_SET:
            is_clean[:] = False
        weights = posterior * is_clean if settings.pair_weights == "posterior" else np.ones_like(posterior)
        plan = {"pairs": rows, "weights": weights, "clean": is_clean}
        if settings.key_library or settings.pair_weights == "look-ahead":
            ids = self._ids_of(rows)
            for modality, other in (("image", "text"), ("text", "image")):
                nearest = key_pairs(vectors[modality].numpy(), ids[modality], ids[other], is_clean, posterior)
                plan[f"by_{modality}"] = np.where(nearest < 0, -1, rows[nearest])
        return {name: torch.from_numpy(values) for name, values in plan.items()}

    def _key_pair_losses(self, batch: Tensors) -> Tensor:
        return paper.key_pair_losses(self._pair_losses, (batch["by_image"], batch["by_text"]), self.group.device)

    def _pair_losses(self, rows: Tensor) -> Tensor:
        return self._info_nce({modality: self._encode(modality, rows) for modality in self.ids}, rows.numpy())

    def _info_nce(self, vectors: Tensors, rows: np.ndarray) -> Tensor:
        images, texts = vectors["image"], vectors["text"]
        return paper.info_nce(images, texts, self.scale, related_pairs(self._ids_of(rows)).to(images.device))

    def _encode(self, modality: str, rows: Tensor) -> Tensor:
        """A worker whose slice is empty encodes one row and drops it, so that it takes part in the backward pass."""
        mine = rows[self.group.my_rows(len(rows))]
        vectors = self.encode(modality, mine if len(mine) else rows[:1])
        return self.group.all_gather(vectors[: len(mine)], len(rows))

    def _ids_of(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {modality: ids[rows] for modality, ids in self.ids.items()}


def related_pairs(ids: dict[str, np.ndarray]) -> Tensor:
    """[B, B] booleans: which pairs share an image or a text."""
    images, texts = ids["image"], ids["text"]
    return torch.from_numpy((images[:, None] == images) | (texts[:, None] == texts))


def fit_matcher(matcher: Matcher, fold: Fold, settings: MatcherSettings, stands_alone: bool = False) -> list[Record]:
    """Train a matcher on a fold's pairs, and then fit its mixture.

    One that `stands_alone` is judged by retrieval. It sees every pair in each epoch, and may keep its starting weights.
    """
    data, device = fold.data, fold.loop.group.device
    pairs, val_pairs = (data.having(rows, "image", "text") for rows in (fold.train, fold.val))
    # Posts known to be fake are evidence for the detector, and only noise to the matcher.
    train, val = (rows[data.selection.labels[rows] == 0] for rows in (pairs, val_pairs))
    matching = Matching(
        encode=lambda modality, rows: matcher.project(modality, data.embedding(modality, rows, device)),
        ids=data.selection.ids,
        train=train,
        val=val,
        scale=SCALE,
        settings=settings,
        group=fold.loop.group,
        weights=None if stands_alone else fold.weights[train],
    )
    history = []
    if len(train) > 1 and len(val):
        stage = matching.stage(
            fold=fold.number,
            checkpoint_name=fold.checkpoint_name("matcher", settings.only(MatcherSettings)),
            parameters=dict(matcher.named_parameters()),
            seed=fold.seed,
            may_keep_start=stands_alone,
        )
        history = fold.loop.fit(stage)

    weights = None if stands_alone else fold.weights[pairs]
    sample = sample_epoch(pairs, weights, torch.Generator().manual_seed(0))[:_PAIRS_FOR_MIXTURE]
    if len(sample):
        mixture, _ = matching.anchored_mixture(sample, matching.vectors(sample))
        matcher.mixture.copy_(torch.tensor(mixture))
    return history


def _cosines(images: Tensor, texts: Tensor) -> np.ndarray:
    """In blocks, because the vectors are float16 and must be widened."""
    blocks = zip(images.split(8192), texts.split(8192))
    return torch.cat([torch.linalg.vecdot(image.float(), text.float()) for image, text in blocks]).numpy()
