"""Noise-robust matching, for any model that turns pairs into unit vectors: the matcher, or the encoder's own towers."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vaeclip.evaluation.retrieval import recall_sum, recalls, reciprocal_rank, retrieval_ranks
from vaeclip.model import losses
from vaeclip.model.matcher import key_pairs
from vaeclip.papers.batch_rng import BatchRng
from vaeclip.papers.mixture import Mixture, clean_by_loss, fit_anchored, random_pairings
from vaeclip.settings import MatcherSettings
from vaeclip.training.loop import Stage, Tensors, descend
from vaeclip.training.process_group import ProcessGroup

SMALLEST_CLEAN_SET = 8
MOST_AN_EPOCH = 200_000  # pairs; each epoch of a larger corpus draws this many
MOST_TO_VALIDATE = 5_000
Encode = Callable[[Tensor], Tensor]  # [B] positions of pairs -> [B, D] unit vectors


@dataclass
class Matching:
    """Pairs are named by their positions in `image_ids` and `text_ids`."""

    image_tower: Encode
    text_tower: Encode
    image_ids: np.ndarray
    text_ids: np.ndarray
    train: np.ndarray
    val: np.ndarray
    scale: float
    settings: MatcherSettings
    team: ProcessGroup
    chance: np.ndarray | None = None  # of each training pair, to be drawn in an epoch
    rows_at_once: int = 4096

    def stage(self, fold: int, key: str, parameters: Tensors, seed: int, may_keep_start: bool) -> Stage:
        settings = self.settings
        return Stage(
            "matcher",
            fold,
            key,
            parameters,
            self.plan,
            self.losses,
            self.validate,
            settings.matcher_epochs,
            settings.matcher_batch_size,
            settings.matcher_learning_rate,
            settings.patience,
            seed,
            True,
            may_keep_start,
        )

    @torch.no_grad()
    def vectors(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """[N, D] float16 twice. Each distinct image and text is encoded once, by one of the workers."""

        def encode(tower: Encode, ids: np.ndarray) -> Tensor:
            _, first, inverse = np.unique(ids[rows], return_index=True, return_inverse=True)
            blocks = torch.from_numpy(rows[first]).split(self.rows_at_once * self.team.size)
            return torch.cat([self._encode(tower, block).half().cpu() for block in blocks])[inverse]

        return encode(self.image_tower, self.image_ids), encode(self.text_tower, self.text_ids)

    def mixture(self, rows: np.ndarray, images: Tensor, texts: Tensor) -> tuple[Mixture, np.ndarray]:
        """The anchored mixture, and the pairs' cosines."""
        cosines = _cosines(images, texts)
        first, second = random_pairings(self.image_ids[rows], self.text_ids[rows])
        return fit_anchored(cosines, _cosines(images[first], texts[second])), cosines

    def clean_probability(self, rows: np.ndarray, images: Tensor, texts: Tensor) -> np.ndarray:
        """Eq. 3-4. `rows` are in random order, so that neighbours serve as negatives."""
        if self.settings.mixture == "anchored":
            mixture, cosines = self.mixture(rows, images, texts)
            return mixture.clean_probability(cosines)
        blocks = torch.arange(len(rows)).tensor_split(-(-len(rows) // self.settings.matcher_batch_size))
        each = [
            self._info_nce(images[block].float(), texts[block].float(), torch.from_numpy(rows)[block]).sum(0)
            for block in blocks
        ]
        return clean_by_loss(torch.cat(each).numpy())

    def plan(self, generator: torch.Generator) -> Tensors:
        """An epoch's pairs with their weights and key pairs, from one GMM and one library for all workers."""
        settings, rows = self.settings, draw(self.train, self.chance, generator)[:MOST_AN_EPOCH]
        if settings.pair_weights == "none" and not settings.key_library:
            return {"pairs": torch.from_numpy(rows), "weights": torch.ones(len(rows))}
        images, texts = self.vectors(rows)
        return self.team.once(lambda: self._sort_pairs(rows, images, texts))

    def _sort_pairs(self, rows: np.ndarray, images: Tensor, texts: Tensor) -> Tensors:
        settings = self.settings
        posterior = self.clean_probability(rows, images, texts)
        clean = posterior >= settings.gmm_threshold
        if clean.sum() < SMALLEST_CLEAN_SET:
            clean[:] = False
        weights = posterior * clean if settings.pair_weights == "posterior" else np.ones_like(posterior)
        plan = {"pairs": rows, "weights": weights, "clean": clean}
        if settings.key_library or settings.pair_weights == "look-ahead":
            ids = self.image_ids[rows], self.text_ids[rows]
            for name, vectors, (own, other) in (("by_image", images, ids), ("by_text", texts, ids[::-1])):
                found = key_pairs(vectors.numpy(), own, other, clean, posterior)
                plan[name] = np.where(found < 0, -1, rows[found])
        return {name: torch.from_numpy(values) for name, values in plan.items()}

    def losses(self, batch: Tensors, noise: BatchRng, optimizer: torch.optim.Optimizer) -> Tensors:
        """Eq. 9-11. Every worker computes the loss of the whole batch, and so takes an equal part of it."""
        weights = batch["weights"].to(self.team.device)
        if self.settings.pair_weights == "look-ahead":
            weights = self.look_ahead(batch, optimizer)
        terms = {"pairs": (weights * self._pair_losses(batch["pairs"]).sum(0)).mean()}
        if self.settings.key_library:
            terms["library"] = self._key_losses(batch).sum(0).mean()
        figures = {"weight": weights.mean()} | (
            {"clean_share": batch["clean"].to(weights).mean()} if "clean" in batch else {}
        )
        terms = {"loss": sum(terms.values(), torch.zeros(()))} | terms | figures
        return {name: value / self.team.size for name, value in terms.items()}

    def look_ahead(self, batch: Tensors, optimizer: torch.optim.Optimizer) -> Tensor:
        """Eq. 6-8. The twin is this model for one unweighted step, which is then undone."""
        parameters = optimizer.param_groups[0]["params"]
        weights, state = [values.detach().clone() for values in parameters], copy.deepcopy(optimizer.state_dict())
        with torch.no_grad():
            before = self._key_losses(batch)
        descend(self.team, optimizer, self._pair_losses(batch["pairs"]).sum(0).mean() / self.team.size)
        with torch.no_grad():
            after = self._key_losses(batch)
            for values, earlier in zip(parameters, weights):
                values.copy_(earlier)
        optimizer.load_state_dict(state)
        return losses.influence_factor(before, after)

    def validate(self) -> dict[str, float]:
        rows = self.val[:MOST_TO_VALIDATE]
        images, texts = self.vectors(rows)
        ranks = retrieval_ranks(images.float(), texts.float(), self.image_ids[rows], self.text_ids[rows])
        first = {f"{direction}_r1": values["r1"] for direction, values in recalls(ranks).items()}
        return {"validation": 1 - reciprocal_rank(ranks), "recall_sum": recall_sum(ranks)} | first

    def _key_losses(self, batch: Tensors) -> Tensor:
        """Eq. 6 and 10: [2, B], over each pair's key pair by image and by text. A missing key pair adds nothing."""
        total = torch.zeros(2, len(batch["pairs"]), device=self.team.device)
        for keys in (batch["by_image"], batch["by_text"]):
            if (found := keys >= 0).any():
                total = total.index_add(1, found.nonzero().flatten().to(total.device), self._pair_losses(keys[found]))
        return total

    def _pair_losses(self, rows: Tensor) -> Tensor:
        return self._info_nce(self._encode(self.image_tower, rows), self._encode(self.text_tower, rows), rows)

    def _info_nce(self, images: Tensor, texts: Tensor, rows: Tensor) -> Tensor:
        related = losses.related_pairs(
            *(torch.from_numpy(ids[rows.numpy()]) for ids in (self.image_ids, self.text_ids))
        )
        return losses.info_nce(images, texts, self.scale, related.to(images.device))

    def _encode(self, tower: Encode, rows: Tensor) -> Tensor:
        """A worker whose share is empty encodes one row and drops it, so that it takes part in the backward pass."""
        mine = rows[self.team.share(len(rows))]
        return self.team.gather(tower(mine if len(mine) else rows[:1])[: len(mine)], len(rows))


def draw(rows: np.ndarray, chance: np.ndarray | None, generator: torch.Generator) -> np.ndarray:
    """As many rows as their chances add up to, in random order. With no chances, all of them."""
    if chance is not None:
        luck = torch.rand(len(rows), generator=generator).numpy() / chance
        rows = rows[np.argsort(luck)[: max(round(float(chance.sum())), min(len(rows), 256))]]
    return rows[torch.randperm(len(rows), generator=generator).numpy()]


def _cosines(images: Tensor, texts: Tensor) -> np.ndarray:
    blocks = zip(images.split(8192), texts.split(8192))
    return torch.cat([torch.linalg.vecdot(image.float(), text.float()) for image, text in blocks]).numpy()
