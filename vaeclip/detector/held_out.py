"""Evidence on posts that it was not fitted on, and calibration on that evidence.

A training post is judged by the copy of a source that left its fold out, and a validation post by all copies. Each post
is taken in three variants: as it is, without its image, and without its text. So the calibrator also learns what to
make of posts that lack one.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vaeclip.copies.splits import VAL
from vaeclip.detector.calibration import Uncalibrated
from vaeclip.detector.thresholds import threshold_table
from vaeclip.errors import VaeclipError
from vaeclip.evidence.source import Evidence, EvidenceSource
from vaeclip.features.batch import BOTH, MODALITIES, Batch, modality_mask
from vaeclip.papers.vae_clip import label_loss
from vaeclip.training.data import TrainingData, in_blocks
from vaeclip.training.sampling import balance_across_modalities

_VARIANTS = ((), ("image",), ("text",))  # the modalities that each one lacks
_VARIANT_WEIGHT = 0.5  # of a post without one of its modalities, beside 1 for the post itself


class HeldOutEvidence:
    """One source's evidence on the sample, summed over the copies that have judged each post."""

    def __init__(self, source: EvidenceSource, posts: int) -> None:
        self.sums = {
            "logits": torch.zeros(len(_VARIANTS), posts, len(source.trust), source.classes),
            "features": torch.zeros(len(_VARIANTS), posts, len(source.slopes)),
            "copies": torch.zeros(posts),
        }

    @torch.no_grad()
    def add(self, source: EvidenceSource, data: TrainingData, to_judge: np.ndarray) -> None:
        """Have a fitted copy judge some posts that it has not learned from. `to_judge` is a mask over all of `data`."""
        for positions in in_blocks(np.flatnonzero(to_judge[data.sample])):
            batch = data.sample_batch(positions, source.requires or MODALITIES)
            for variant, evidence in enumerate(_evidence_by_variant(source.eval(), batch)):
                self.sums["logits"][variant, positions] += evidence.logits
                self.sums["features"][variant, positions] += evidence.features
            self.sums["copies"][positions] += 1

    def is_judged(self) -> np.ndarray:
        return self.sums["copies"].numpy() > 0

    def mean(self, variants: np.ndarray | int, positions: np.ndarray) -> Evidence:
        copies = self.sums["copies"][positions]
        logits, features = self.sums["logits"][variants, positions], self.sums["features"][variants, positions]
        return Evidence(logits / copies[:, None, None], features / copies[:, None])


class Calibrated(NamedTuple):
    log_loss: float  # on validation posts
    thresholds: list[dict[str, Any]]


@torch.no_grad()
def calibrate(
    calibrator: Uncalibrated, held_out: Mapping[str, HeldOutEvidence], data: TrainingData, weights: np.ndarray
) -> Calibrated:
    """Fit `calibrator` on the posts that every source has judged so far. `weights` are those of all of `data`."""
    positions = np.flatnonzero(np.all([each.is_judged() for each in held_out.values()], axis=0))
    rows = data.sample[positions]
    labels, weights = torch.from_numpy(data.selection.labels[rows]), weights[rows]
    masks = _masks_by_variant(data.present(rows))

    # Only a post with both modalities has other variants that differ from it.
    variant_weights = _VARIANT_WEIGHT * weights * (masks[0] == BOTH).numpy()
    balanced = balance_across_modalities(
        masks=masks.flatten().numpy(),
        labels=labels.repeat(len(_VARIANTS)).numpy(),
        weights=np.concatenate([weights, variant_weights, variant_weights]),
        prior=calibrator.prior.numpy(),
    ).reshape(len(_VARIANTS), -1)
    variants, posts = np.nonzero(balanced)
    calibrator.fit(
        {name: each.mean(variants, positions[posts]) for name, each in held_out.items()},
        masks[variants, posts],
        labels[posts],
        torch.from_numpy(balanced[variants, posts]),
    )

    logits = calibrator({name: each.mean(0, positions) for name, each in held_out.items()}, masks[0])
    is_val = data.selection.splits[rows] == VAL
    log_loss = np.average(label_loss(logits, labels).numpy(), weights=weights * is_val)
    suspicion = 1 - logits.softmax(1)[:, 0].numpy()
    prevalence = 1 - float(calibrator.prior[0])
    return Calibrated(float(log_loss), threshold_table(labels.numpy() > 0, suspicion, weights, prevalence))


def _masks_by_variant(present: dict[str, Tensor]) -> Tensor:
    """[variants, B] modality masks."""
    shown = [{name: has & (name not in lacking) for name, has in present.items()} for lacking in _VARIANTS]
    return torch.stack([modality_mask(each) for each in shown])


def _evidence_by_variant(source: EvidenceSource, batch: Batch) -> list[Evidence]:
    if not source.requires:
        return [_checked(source, batch.without(*lacking)) for lacking in _VARIANTS]
    # Its evidence is the same for every variant that has what it reads, and nothing for the others.
    evidence, applies = _checked(source, batch), batch.has(*source.requires)
    return [evidence.where(applies & set(lacking).isdisjoint(source.requires)) for lacking in _VARIANTS]


def _checked(source: EvidenceSource, batch: Batch) -> Evidence:
    """A mistake in a custom source must not be broadcast into a model that is silently wrong."""
    evidence = source(batch)
    found = tuple(evidence.logits.shape), tuple(evidence.features.shape)
    wanted = (len(batch), len(source.trust), source.classes), (len(batch), len(source.slopes))
    if found != wanted:
        raise VaeclipError(
            f"The evidence {source.name!r} gave logits and features of the shapes {found}, but its `trust` and "
            f"`slopes` promise {wanted}."
        )
    if not (evidence.logits.isfinite().all() and evidence.features.isfinite().all()):
        raise VaeclipError(f"The evidence {source.name!r} gave values that are not finite.")
    return evidence
