"""The work of one training job on one worker: load, fit, and save the detector with its baselines."""

import numpy as np

from vaeclip import __version__
from vaeclip.copies.splits import TRAIN
from vaeclip.detector import Detector
from vaeclip.evaluation.baselines import Baselines
from vaeclip.manifest import FORMAT_VERSION
from vaeclip.settings import TrainSettings
from vaeclip.training.data import Posts, repeat_weights
from vaeclip.training.detector import fit_detector
from vaeclip.training.loop import Loop
from vaeclip.training.selection import Selection


def train_and_save(selection: Selection, settings: TrainSettings, out: str, loop: Loop) -> None:
    posts, store = Posts.load(selection), selection.store
    trained = fit_detector(posts, settings, settings.seed, loop)
    if loop.team.rank:
        return
    if selection.classes:
        fit_baselines(posts).save(out)
    card = {
        "format_version": FORMAT_VERSION,
        "vaeclip_version": __version__,
        "classes": selection.classes,
        "encoder": store.encoder | {"precision": "/".join(store.manifest["precision"])},
        "settings": trained.ensemble.settings.model_dump(),
        "seed": settings.seed,
        "protocol": selection.protocol,
        "validation": {"log_loss": trained.objective} if selection.classes else {"recall_sum": -trained.objective},
        "thresholds": trained.thresholds,
        "notes": trained.notes,
        "history": trained.history,
    }
    Detector(trained.ensemble, card).save(out)


def fit_baselines(posts: Posts) -> Baselines:
    selection = posts.selection
    kept = np.flatnonzero(selection.splits[posts.sample] == TRAIN)
    rows = posts.sample[kept]
    baselines = Baselines(selection.store.width, len(selection.classes))
    wording = [posts.raw_texts[position] for position in kept]
    baselines.fit(
        *posts.embeddings(rows),
        wording,
        selection.labels[rows],
        repeat_weights(selection)[rows],
        selection.groups[rows],
    )
    return baselines
