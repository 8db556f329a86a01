"""Weights of format version 1, renamed to what today's modules call them. No value changes."""

import re

import torch
from torch import Tensor

from vaeclip.detector.card import ModelCard

Weights = dict[str, Tensor]

# Format 1 kept one pair of means for all views. These are the rows that each one uses.
_ROWS_OF_MEANS = {"image": [0], "text": [1], "product": [0, 1], "both": [0, 1]}
_PATHS = ["image", "text", "product", "ngrams"]  # in the order of the calibrator's weights


def upgrade_card(card: ModelCard) -> ModelCard:
    """Format 1 did not list a model's sources."""
    if card.format_version > 1:
        return card
    sources = ["network", *_PATHS, "cue"] if card.settings.linear_paths else ["network"]
    return card.model_copy(update={"format_version": 2, "sources": [] if card.is_matcher_only else sources})


def upgrade_model(card: ModelCard, old: Weights) -> Weights:
    if card.format_version > 1:
        return old
    if card.is_matcher_only:
        return {name.removeprefix("members.0."): values for name, values in old.items() if ".matcher." in name}

    classes = len(card.classes)
    new = {
        re.sub(r"^members\.(\d+)\.", r"sources.network.folds.\1.network.", name): values
        for name, values in old.items()
        if name.startswith("members.")
    }
    new["calibrator.prior"] = old["calibrator.prior"]
    if not card.settings.calibrate:
        return new

    new |= {name: old[name] for name in ("calibrator.bias", "calibrator.sharpness")}
    new["calibrator.modality_bias"] = old["calibrator.form_bias"]
    new |= _source_weights("network", trust=old["calibrator.network"][None], slopes=old["calibrator.mismatch"])
    if card.settings.linear_paths:
        for path, trust in zip(_PATHS, old["calibrator.paths"]):
            new[f"sources.{path}.folds.0.coefficients"] = old[f"paths.{path}"]
            new |= _view(f"sources.{path}.folds.0", path, old)
            new |= _source_weights(path, trust=trust, slopes=torch.zeros(0, classes))
        new["sources.cue.folds.0.direction"] = old["cue"]
        new |= _source_weights("cue", trust=torch.zeros(0), slopes=old["calibrator.cue"][None])
    return new


def upgrade_baselines(card: ModelCard, old: Weights) -> Weights:
    if card.format_version > 1:
        return old
    new = {"prior": old["prior"]}
    for name in ("image", "text", "both", "ngrams"):
        new[f"models.{name}.coefficients"] = old[f"weights.{name}"]
        new[f"models.{name}.bias"] = old[f"biases.{name}"]
        new |= _view(f"models.{name}", name, old)
    return new


def _source_weights(source: str, trust: Tensor, slopes: Tensor) -> Weights:
    return {f"calibrator.sources.{source}.trust": trust, f"calibrator.sources.{source}.slopes": slopes}


def _view(owner: str, view: str, old: Weights) -> Weights:
    if view == "ngrams":
        return {f"{owner}.view.idf": old["views.rarity"]}
    return {f"{owner}.view.means": old["views.means"][_ROWS_OF_MEANS[view]]}
