"""Train one fold's network: the matcher and the style VAE, and then the fusion and the classifier."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vaeclip.features.batch import MODALITIES, modality_mask
from vaeclip.papers.batch_rng import BatchRng
from vaeclip.papers.network import Network
from vaeclip.papers.settings import NetworkSettings, StyleSettings
from vaeclip.papers.style_vae import STYLE_WIDTH, StyleVae
from vaeclip.training.checkpoints import Tensors
from vaeclip.training.data import in_blocks
from vaeclip.training.fold import Fold
from vaeclip.training.loop import length_of, rows_of
from vaeclip.training.matching import fit_matcher
from vaeclip.training.sampling import balance_across_modalities, sample_epoch
from vaeclip.training.stage import Record, Stage

# Modality dropout takes the image in this share of cases, and else the text. Real posts lack images more often.
_IMAGE_SHARE_OF_DROPOUT = 2 / 3
_VALIDATED_AT_ONCE = 512

# Examples are tensors of one length: `rows` in the fold's data, `weights`, and whether each modality is shown.
PostLosses = Callable[[Tensors, BatchRng | None], Tensors]  # examples -> each loss of each post


class FoldTrainer:
    def __init__(self, network: Network, fold: Fold) -> None:
        self.network, self.fold = network, fold
        self.settings, self.data, self.group = network.settings, fold.data, fold.loop.group
        self.labels = torch.from_numpy(self.data.selection.labels)

    def fit(self) -> list[Record]:
        network, history = self.network, []
        network.to(self.group.device)
        if network.matcher:
            history += fit_matcher(network.matcher, self.fold, self.settings)
        if network.style:
            history += self._fit_style(network.style)
        history += self._fit_classifier()
        network.cpu()
        return history

    def _fit_style(self, style: StyleVae) -> list[Record]:
        train, val = (self.data.having(rows, "text") for rows in (self.fold.train, self.fold.val))
        if not len(train):
            return []

        def post_losses(examples: Tensors, rng: BatchRng | None) -> Tensors:
            rows, device = examples["rows"], self.group.device
            texts = self.network.standardised(self.data.batch(rows, device, ["text"]), "text")
            return style.losses(texts, self.labels[rows].to(device), self.settings.kl_weight, rng)

        return self._fit_stage(
            name="style",
            depends_on=self.settings.only(StyleSettings),
            parameters=dict(style.named_parameters()),
            epochs=self.settings.style_epochs,
            plan_epoch=lambda generator: self._sample_examples(train, generator),
            post_losses=post_losses,
            val=val if len(val) else train,
        )

    def _fit_classifier(self) -> list[Record]:
        device, train = self.group.device, self.fold.train
        # This is filled in place. Small blocks that were kept to be joined would fragment the heap.
        styles = torch.zeros(len(self.labels), STYLE_WIDTH, device=device)
        for rows in in_blocks(np.arange(len(self.labels))):
            styles[rows] = self.network.style_of(self.data.batch(rows, device, ["text"]))

        def post_losses(examples: Tensors, rng: BatchRng | None) -> Tensors:
            rows = examples["rows"]
            batch = self.data.batch(rows, device)
            for modality in MODALITIES:
                batch = batch.showing(modality, examples[modality].to(device))
            return self.network.losses(batch, styles[rows], self.labels[rows].to(device), rng)

        return self._fit_stage(
            name="classifier",
            depends_on=self.settings.only(NetworkSettings),
            parameters=self.network.stage_two_parameters(),
            epochs=self.settings.epochs,
            plan_epoch=lambda generator: self._drop_modalities(self._sample_examples(train, generator), generator),
            post_losses=post_losses,
            val=self.fold.val,
        )

    def _examples(self, rows: np.ndarray, weights: np.ndarray) -> Tensors:
        return {"rows": torch.from_numpy(rows), "weights": torch.from_numpy(weights)} | self.data.present(rows)

    def _sample_examples(self, rows: np.ndarray, generator: torch.Generator) -> Tensors:
        """The posts' weights decide which are drawn, so those that are drawn count equally."""
        drawn = sample_epoch(rows, self.fold.weights[rows], generator)
        return self._examples(drawn, np.ones(len(drawn), np.float32))

    def _drop_modalities(self, examples: Tensors, generator: torch.Generator) -> Tensors:
        """Hide the image or the text of some pairs, and reweigh so that its absence says nothing about the class."""
        rate = self.settings.modality_dropout
        if not rate:
            return examples
        uniform = torch.rand(length_of(examples), generator=generator)
        drop_one = examples["image"] & examples["text"] & (uniform < rate)
        drop_text = drop_one & (uniform > rate * _IMAGE_SHARE_OF_DROPOUT)
        drop_image = drop_one & ~drop_text
        shown = {"image": examples["image"] & ~drop_image, "text": examples["text"] & ~drop_text}
        weights = balance_across_modalities(
            masks=modality_mask(shown).numpy(),
            labels=self.labels[examples["rows"]].numpy(),
            weights=examples["weights"].numpy(),
            prior=self.data.selection.prior(),
        )
        return examples | shown | {"weights": torch.from_numpy(weights)}

    def _fit_stage(
        self,
        *,
        name: str,
        depends_on: dict[str, Any],
        parameters: Tensors,
        epochs: int,
        plan_epoch: Callable[[torch.Generator], Tensors],
        post_losses: PostLosses,
        val: np.ndarray,
    ) -> list[Record]:
        """Minimise a weighted mean of losses over posts, and stop early by the label loss on `val`."""
        group, val_examples = self.group, self._examples(val, self.fold.weights[val])

        def my_weighted_sums(examples: Tensors, rng: BatchRng | None) -> Tensors:
            mine = rows_of(examples, group.my_rows(length_of(examples)))
            return {term: values @ mine["weights"].to(values) for term, values in post_losses(mine, rng).items()}

        def losses(examples: Tensors, rng: BatchRng, _: torch.optim.Optimizer) -> Tensors:
            return {term: total / rng.batch_size for term, total in my_weighted_sums(examples, rng).items()}

        def validate() -> dict[str, float]:
            starts = range(0, len(val), _VALIDATED_AT_ONCE)
            blocks = (rows_of(val_examples, slice(start, start + _VALIDATED_AT_ONCE)) for start in starts)
            my_total = torch.tensor([my_weighted_sums(block, None)["label"].item() for block in blocks]).sum()
            return {"validation": group.all_reduce(my_total).item() / val_examples["weights"].sum().item()}

        stage = Stage(
            name=name,
            fold=self.fold.number,
            checkpoint_name=self.fold.checkpoint_name(name, depends_on),
            parameters=parameters,
            plan_epoch=plan_epoch,
            losses=losses,
            validate=validate,
            epochs=epochs,
            batch_size=self.settings.batch_size,
            learning_rate=self.settings.learning_rate,
            patience=self.settings.patience,
            seed=self.fold.seed,
        )
        return self.fold.loop.fit(stage)
