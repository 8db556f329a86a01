"""From selected posts to a fitted model and its card."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from vaeclip import __version__
from vaeclip.copies.splits import TRAIN
from vaeclip.detector.api import Detector
from vaeclip.detector.card import LOG_LOSS, RECALL_SUM, ModelCard, ModelEncoder, Objective
from vaeclip.detector.cross_fitting import CrossFitting
from vaeclip.detector.held_out import calibrate
from vaeclip.detector.models import Classifier, MatcherOnly, Model
from vaeclip.detector.settings import ModelSettings
from vaeclip.evidence.catalogue import source_names, source_types
from vaeclip.evidence.source import column_groups_of
from vaeclip.features.batch import hidden_modalities
from vaeclip.manifest import MODEL_FORMAT_VERSION
from vaeclip.training.data import TrainingData
from vaeclip.training.loop import Loop
from vaeclip.training.matching import fit_matcher
from vaeclip.training.notes import matcher_notes
from vaeclip.training.selection import Selection
from vaeclip.training.stage import Record

_FEWEST_PAIRS = 8
_FEWEST_GROUPS_A_FOLD = 4


class Fitted(NamedTuple):
    model: Model
    settings: ModelSettings  # as they were used
    validation: float  # the objective
    history: list[Record]
    notes: list[str]
    sources: list[str] = []
    thresholds: list[dict[str, Any]] = []


class Task(NamedTuple):
    """What differs between training a classifier and training the matcher alone."""

    objective: Objective
    fit: Callable[[TrainingData, ModelSettings, int, Loop, bool], Fitted]
    most_epochs: Callable[[ModelSettings], int]


def task_for(selection: Selection) -> Task:
    if selection.classes:
        return Task(LOG_LOSS, _fit_classifier, _classifier_epochs)
    return Task(RECALL_SUM, _fit_matcher_only, lambda settings: settings.matcher_epochs + 1)


def load_data(selection: Selection, settings: ModelSettings) -> TrainingData:
    """With the columns that the model's sources need."""
    return TrainingData.load(selection, column_groups_of(source_types(settings).values()))


def fit_detector(data: TrainingData, settings: ModelSettings, seed: int, loop: Loop, interim: bool = False) -> Detector:
    """With `interim`, the objective so far is reported after each fold, so that a sweep can stop a poor trial."""
    selection, store = data.selection, data.selection.store
    task = task_for(selection)
    fitted = task.fit(data, settings, seed, loop, interim)
    card = ModelCard(
        format_version=MODEL_FORMAT_VERSION,
        vaeclip_version=__version__,
        classes=selection.classes,
        sources=fitted.sources,
        encoder=ModelEncoder(**store.encoder.model_dump(), precision="/".join(store.manifest.precision)),
        settings=fitted.settings,
        seed=seed,
        protocol=selection.protocol,
        validation={task.objective.name: fitted.validation},
        thresholds=fitted.thresholds,
        notes=fitted.notes + matcher_notes(fitted.history),
        history=fitted.history,
    )
    return Detector(fitted.model.eval(), card)


def _fit_classifier(data: TrainingData, settings: ModelSettings, seed: int, loop: Loop, interim: bool) -> Fitted:
    selection = data.selection
    settings, notes = _adapt_to_corpus(data, settings)
    data = data.hiding(hidden_modalities(settings.modalities))
    sources = source_names(settings)
    model = Classifier(selection.store.width, selection.classes, sources, settings, seed)
    model.calibrator.prior.copy_(torch.from_numpy(selection.prior()))
    cross_fitting = CrossFitting(data, settings, seed, loop)

    def report_interim() -> None:
        if interim and len(cross_fitting.held_out) == len(sources):
            so_far = calibrate(copy.deepcopy(model.calibrator), cross_fitting.held_out, data, cross_fitting.weights)
            loop.report({"stage": "interim", LOG_LOSS.name: so_far.log_loss})

    # The quick sources go first, so that the whole model can be judged after each fold of the slow ones.
    for ensemble in model.ensembles.values():
        if not ensemble.first.is_distributed:
            cross_fitting.fit_apart(ensemble)
    for ensemble in model.ensembles.values():
        if ensemble.first.is_distributed:
            cross_fitting.fit_together(ensemble, between_folds=report_interim)
    log_loss, thresholds = calibrate(model.calibrator, cross_fitting.held_out, data, cross_fitting.weights)
    return Fitted(model, settings, log_loss, cross_fitting.history, notes, sources, thresholds)


def _fit_matcher_only(data: TrainingData, settings: ModelSettings, seed: int, loop: Loop, interim: bool) -> Fitted:
    """Each of its epochs reports the objective anyway, so `interim` adds nothing."""
    settings = _changed(settings, folds=1, matcher=True, modalities="both", evidence=[])
    model = MatcherOnly(data.selection.store.width, seed)
    (fold,) = CrossFitting(data, settings, seed, loop).folds()
    history = fit_matcher(model.matcher.to(loop.group.device), fold, settings, stands_alone=True)
    recall_sum = next(record[RECALL_SUM.name] for record in history if record["kept"])
    notes = ["The posts have no labels, so only the matcher was trained."]
    return Fitted(model.cpu(), settings, recall_sum, history, notes)


def _adapt_to_corpus(data: TrainingData, settings: ModelSettings) -> tuple[ModelSettings, list[str]]:
    """Switch off what this corpus cannot train. Also returns notes for the user."""
    selection, notes = data.selection, []
    train = np.flatnonzero(selection.splits == TRAIN)
    modalities: str = settings.modalities
    for modality, other in (("image", "text"), ("text", "image")):
        classes_with_it = np.unique(selection.labels[data.having(train, modality)])
        if settings.modalities == "both" and len(classes_with_it) < 2:
            modalities = other
            notes.append(f"Fewer than two classes have any {modality}s, so the detector looks at {other}s alone.")

    can_match = modalities == "both" and len(data.having(train, "image", "text")) >= _FEWEST_PAIRS
    if settings.matcher and not can_match:
        notes.append("The matcher was skipped: there are too few image-text pairs to learn from.")
    most_folds = max(1, len(np.unique(selection.groups[train])) // _FEWEST_GROUPS_A_FOLD)
    adapted = _changed(
        settings,
        modalities=modalities,
        matcher=settings.matcher and can_match,
        style="none" if modalities == "image" else settings.style,
        folds=min(settings.folds, most_folds),
        linear_paths=settings.linear_paths and settings.calibrate,
    )
    return adapted, notes


def _changed(settings: ModelSettings, **changes: Any) -> ModelSettings:
    return ModelSettings(**settings.only(ModelSettings) | changes)


def _classifier_epochs(settings: ModelSettings) -> int:
    matcher = settings.matcher_epochs if settings.matcher else 0
    style = settings.style_epochs if settings.style != "none" else 0
    return settings.folds * (matcher + style + settings.epochs)
