"""From selected posts to a calibrated detector: folds, linear paths, one network a fold, then calibration."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vaeclip import storage
from vaeclip.copies.splits import TRAIN, VAL, assign_groups
from vaeclip.features.cues import read_cue
from vaeclip.model.ensemble import Ensemble
from vaeclip.model.linear import PENALTIES, VIEWS, fit_logistic, has_view
from vaeclip.model.network import is_present
from vaeclip.settings import EvidenceSettings, ModelSettings
from vaeclip.training.data import Posts, repeat_weights
from vaeclip.training.held_out import HeldOut
from vaeclip.training.loop import Loop, Record, Tensors
from vaeclip.training.stages import FoldTrainer

_FEWEST_PAIRS = 8


@dataclass
class Trained:
    ensemble: Ensemble
    history: list[Record]
    notes: list[str]
    objective: float  # validation log-loss, or minus the sum of validation recalls
    thresholds: list[dict[str, Any]] = field(default_factory=list)


def fit_detector(posts: Posts, settings: ModelSettings, seed: int, loop: Loop, interim: bool = False) -> Trained:
    """With `interim`, the objective of the folds so far is reported after each, so that a sweep can stop early."""
    selection = posts.selection
    settings, notes = _fit_to_corpus(posts, settings)
    train, val = (np.flatnonzero(selection.splits == side) for side in (TRAIN, VAL))
    weights = repeat_weights(selection) if settings.discount_repeats else np.ones(len(selection.rows), np.float32)
    counts = np.bincount(selection.labels[train], minlength=len(selection.classes)).clip(1)
    prior, key = counts / counts.sum(), selection.key
    folds = np.full(len(weights), -1)
    if settings.folds > 1:
        folds[train] = assign_groups(selection.groups[train], selection.labels[train], np.ones(settings.folds), seed)

    ensemble = Ensemble(selection.store.width, len(selection.classes), settings, seed)
    members = [
        FoldTrainer(ensemble, fold, posts, train[folds[train] != fold], val, weights, prior, seed, key, loop)
        for fold in range(settings.folds)
    ]
    if not selection.classes:
        history = members[0].fit()
        return Trained(
            ensemble, history, notes + _matcher_notes(history), -next(r["recall_sum"] for r in history if r["kept"])
        )

    ensemble.calibrator.prior.copy_(torch.from_numpy(prior))
    paths = _fit_linear_parts(
        ensemble, posts, weights, folds, loop, storage.digest(key, seed, settings.only(EvidenceSettings))
    )
    held_out = HeldOut(ensemble, posts, weights, folds, paths)
    history = []
    for member in members:
        if settings.standardise:
            member.network.means.copy_(ensemble.views.means)
        history += member.fit()
        held_out.add(member.fold)
        if interim and member is not members[-1]:
            loop.report({"stage": "interim", "objective": held_out.calibrate(copy.deepcopy(ensemble.calibrator))[0]})
    objective, thresholds = held_out.calibrate(ensemble.calibrator)
    return Trained(ensemble, history, notes + _matcher_notes(history), objective, thresholds)


def _fit_to_corpus(posts: Posts, settings: ModelSettings) -> tuple[ModelSettings, list[str]]:
    """Switch off what this corpus cannot train."""
    selection, changes, notes = posts.selection, dict[str, Any](), []
    train = selection.splits == TRAIN
    has = {"image": train & (selection.image_ids >= 0), "text": train & (selection.text_ids >= 0)}
    if not selection.classes:
        changes = {"folds": 1, "matcher": True, "modalities": "both"}
        notes.append("The posts have no labels, so only the matcher was trained.")
    else:
        for modality, other in (("image", "text"), ("text", "image")):
            if settings.modalities == "both" and len(np.unique(selection.labels[has[modality]])) < 2:
                changes["modalities"] = other
                notes.append(f"Fewer than two classes have any {modality}s, so the detector looks at {other}s alone.")
        modalities = changes.get("modalities", settings.modalities)
        if settings.matcher and (modalities != "both" or (has["image"] & has["text"]).sum() < _FEWEST_PAIRS):
            changes["matcher"] = False
            notes.append("The matcher was skipped: there are too few image-text pairs to learn from.")
        if modalities == "image":
            changes["style"] = "none"
        changes["folds"] = min(settings.folds, max(1, len(np.unique(selection.groups[train])) // 4))
        changes["linear_paths"] = settings.linear_paths and settings.calibrate
    return ModelSettings(**settings.only(ModelSettings) | changes), notes


def _matcher_notes(history: list[Record]) -> list[str]:
    epochs = [record for record in history if record["stage"] == "matcher"]
    notes = []
    if any(record.get("clean_share") == 0 for record in epochs):
        notes.append(
            "In some epochs next to no pair reached --gmm-threshold, so the clean set and the key library were empty."
        )
    if any(record["kept"] and record["epoch"] == 0 for record in epochs):
        notes.append("No epoch beat the encoder's own matching on validation data, so that was kept.")
    return notes


def _fit_linear_parts(
    ensemble: Ensemble, posts: Posts, weights: np.ndarray, folds: np.ndarray, loop: Loop, key: str
) -> Tensor:
    """Fit the views, the cue and the linear paths. Returns the paths' held-out logits for `posts.sample`."""
    state: Tensors = {
        name: values for name, values in ensemble.state_dict().items() if name.startswith(("views.", "paths.", "cue"))
    }
    if saved := loop.load(key):
        logits = saved[1].pop("logits")
        ensemble.load_state_dict(saved[1], strict=False)
        return logits
    selection, sample, team, settings = posts.selection, posts.sample, loop.team, ensemble.settings
    labels, weights, folds, train = (
        selection.labels[sample],
        weights[sample],
        folds[sample],
        selection.splits[sample] == TRAIN,
    )
    images, texts = ensemble.visible(*posts.embeddings(sample))
    ensemble.views.fit(images, texts, [text for text, kept in zip(posts.raw_texts, train) if kept], weights * train)
    logits = torch.zeros(len(sample), len(VIEWS), 2, ensemble.classes)
    if settings.linear_paths:
        cue, pictured = torch.from_numpy(read_cue(selection.store.output)), is_present(images).flatten().numpy() & train
        if pictured.any():
            offset = ensemble.views.means[0] @ cue
            spread = np.average(((images @ cue - offset) ** 2).numpy(), weights=weights * pictured) ** 0.5
            ensemble.cue.copy_(torch.cat([cue, -offset[None]]) / max(spread, 1e-4))
        views = ensemble.views(images, texts, posts.raw_texts)
        for fold in range(team.rank, settings.folds, team.size):
            fitted = {}
            for name, view in views.items():
                rows = train & (folds != fold) & has_view(view)
                fitted[name] = torch.from_numpy(
                    fit_logistic(view[rows], labels[rows], weights[rows], ensemble.classes, PENALTIES[name])
                )
                ensemble.paths[name].add_(fitted[name] / settings.folds)
            share = np.where(train, folds == fold, 1 / settings.folds).astype(np.float32)
            logits += ensemble.path_logits(views, fitted) * torch.from_numpy(share)[:, None, None, None]
        logits = team.sum(logits)
        for path in ensemble.paths.values():
            path.copy_(team.sum(path))
    loop.save(key, {}, {"": state | {"logits": logits}})
    return logits
