"""Which posts an epoch shows, and how much each one counts."""

import numpy as np
import torch

from vaeclip.features.batch import MODALITY_MASKS
from vaeclip.training.selection import Selection

_SHORTEST_EPOCH = 256
_MOST_UPWEIGHTING = 3


def repeat_weights(selection: Selection) -> np.ndarray:
    """A viral post is one piece of evidence, not thousands.

    Each duplicate group has a weight of 1. Within it, the repeats of an image or a text share what one post would get.
    """
    groups = selection.duplicates

    def repeats_in_group(ids: np.ndarray) -> np.ndarray:
        group_and_id = groups * (ids.max() + 2) + ids + 1  # ids start at -1
        _, inverse, counts = np.unique(group_and_id, return_inverse=True, return_counts=True)
        return counts[inverse]

    image_ids, text_ids = selection.ids["image"], selection.ids["text"]
    text_repeats = np.where(text_ids < 0, 1, repeats_in_group(text_ids))
    weights = 1 / np.maximum(repeats_in_group(image_ids), text_repeats)
    return (weights / np.bincount(groups, weights)[groups]).astype(np.float32)


def sample_epoch(rows: np.ndarray, weights: np.ndarray | None, generator: torch.Generator) -> np.ndarray:
    """As many of `rows` as their weights add up to, heavier ones more often, in random order. No weights takes all."""
    if weights is not None:
        size = max(round(float(weights.sum())), min(len(rows), _SHORTEST_EPOCH))
        priority = torch.rand(len(rows), generator=generator).numpy() / weights
        rows = rows[np.argsort(priority)[:size]]
    return rows[torch.randperm(len(rows), generator=generator).numpy()]


def balance_across_modalities(
    masks: np.ndarray, labels: np.ndarray, weights: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """New weights, under which the classes have the shares in `prior` among the posts of every modality mask.

    The lack of an image or a text then says nothing about the class. A mask that occurs in one class alone gets no
    weight, since it could teach nothing else.
    """
    totals = np.zeros((MODALITY_MASKS, len(prior)))
    np.add.at(totals, (masks, labels), weights)
    # The scarcest class limits a mask's new total, so that a handful of posts is never blown up to match thousands.
    supported = np.where(totals > 0, totals / prior.clip(1e-9), np.inf).min(1)
    new_totals = np.minimum(totals.sum(1), _MOST_UPWEIGHTING * supported)
    new_totals[(totals > 0).sum(1) < 2] = 0
    factors = new_totals[:, None] * prior / totals.clip(1e-9)
    return (weights * factors[masks, labels]).astype(np.float32)
