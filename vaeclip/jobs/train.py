"""`vaeclip train`: store -> selected and split posts -> both stages on Ray Train -> a saved model."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from vaeclip import hashing, storage
from vaeclip.corpus.label_tables import label_files
from vaeclip.detector.card import POSTS, WEIGHTS, SavedModel
from vaeclip.detector.settings import LoadSettings, ModelSettings
from vaeclip.errors import DamagedFile
from vaeclip.evidence.settings import Agreement, EvidenceSettings
from vaeclip.jobs.settings import TrainSettings
from vaeclip.manifest import ModelManifest
from vaeclip.runtime import console
from vaeclip.runtime.placement import Placement, Step, place, place_on_ray
from vaeclip.runtime.registry import log_model
from vaeclip.runtime.tracking import Run, showing_epochs, tracked
from vaeclip.store.parts import write_part
from vaeclip.store.reader import Store
from vaeclip.store.writer import Writer, writing

# These load torch, which must wait until the arguments have been checked.
if TYPE_CHECKING:
    from vaeclip.detector.api import Detector
    from vaeclip.training.loop import Loop
    from vaeclip.training.selection import Selected, Selection


def train(
    store: storage.PathLike, out: storage.PathLike, *, callbacks: Sequence[Any] = (), **settings: Any
) -> "Detector":
    """Train a detector on the labelled posts of `store`, or the matcher alone if it has none, and save it in `out`.

    `callbacks` are `ray.train.UserCallback`s. With any, the job runs on Ray Train however small it is.
    """
    chosen, opened, out = TrainSettings.of(settings), Store(store), storage.absolute(out)
    chosen.check_callbacks(callbacks)
    selected, job = select_posts(opened, chosen)
    inputs = [opened.url, *label_files(chosen)]
    with writing(out, "model", job, chosen.overwrite, inputs) as writer, tracked("train") as run:
        run.log_settings({"store": opened.url, "model": out} | chosen.model_dump())
        if holds_model(writer):
            console.say(f"{out} already holds this job's model.")
            writer.clear_work()
        else:
            writer.begin()
            where = place_on_ray if callbacks else partial(place, Step.TRAIN, len(selected.selection.rows))
            placement = where(chosen, out=out, inputs=[opened.url])
            writer.publish(train_into_draft(writer, selected, chosen, placement, run, callbacks))
        if run.name == "train":  # as a step of another job, this has been said
            console.show_counts("Status", opened.status_counts())
        return announce_model(out, run)


def check_plugins(settings: EvidenceSettings) -> None:
    """Import the user's classes before any work. A wrong name then costs nothing, and the job may load its model."""
    for plugin in settings.plugins():
        plugin.refuse_if_unfindable()
    if settings.plugins():
        from vaeclip.evidence.catalogue import source_types
        from vaeclip.model.fusion import find_fusion

        find_fusion(settings.fusion)
        source_types(settings)


def select_posts(store: Store, settings: TrainSettings) -> tuple["Selected", dict[str, Any]]:
    """The posts to train on, and what tells this job from another."""
    from vaeclip.training.selection import select

    check_plugins(settings)
    selected = select(store, settings)
    console.say("\n".join([*selected.notes, selected.selection.summary()]))
    job = {"posts, labels or split": selected.selection.digest, "seed": settings.seed} | settings.only(ModelSettings)
    job["remember"] = settings.remember
    return selected, job


def holds_model(writer: Writer) -> bool:
    """Whether this job's model is finished and whole. A damaged one is trained again."""
    from vaeclip.detector.api import Detector

    if not writer.is_finished():
        return False
    damaged = writer.damaged(writer.intact())
    console.show_repairs(writer.url, damaged)
    if not damaged:
        with suppress(DamagedFile):  # a model from before 0.3.0 has no checksums, so only loading it shows damage
            Detector.load(writer.url)
            return True
    return False


def train_into_draft(
    writer: Writer,
    selected: "Selected",
    settings: TrainSettings,
    placement: Placement,
    run: Run,
    callbacks: Sequence[Any] = (),
) -> ModelManifest:
    """Write a model's files into the draft. Returns the manifest to publish them with."""
    from vaeclip.detector.fitting import task_for
    from vaeclip.detector.known import measure_agreement
    from vaeclip.runtime.train import Training, run_training

    selection = selected.selection
    remembers = selection.classes and settings.remembers
    agreement = measure_agreement(selected.posts, selection.classes, selection.prior()) if remembers else None
    work = partial(_train_and_save, selection, settings, agreement, writer.draft)
    with showing_epochs(run, "train", task_for(selection).most_epochs(settings)) as report:
        run_training(Training(work=work, checkpoints=writer.checkpoints, report=report, callbacks=callbacks), placement)
    write_part(f"{writer.draft}/{POSTS}", selected.posts)
    weights = hashlib.sha256(storage.read(f"{writer.draft}/{WEIGHTS}")).hexdigest()
    return ModelManifest(id=hashing.digest(weights, writer.job), encoder=selection.store.encoder)


def _train_and_save(
    selection: "Selection", settings: TrainSettings, agreement: dict[str, Agreement] | None, folder: str, loop: "Loop"
) -> None:
    """What each worker does. The first one saves the model, with its baselines."""
    from vaeclip.detector.fitting import fit_detector, load_data
    from vaeclip.evaluation.baselines import Baselines

    data = load_data(selection, settings)
    detector = fit_detector(data, settings, settings.seed, loop)
    if loop.group.rank == 0:
        detector.card = detector.card.model_copy(update={"agreement": agreement})
        detector.save(folder)
        if not detector.card.is_matcher_only:
            Baselines.fit(data, settings).save(folder)


def announce_model(folder: str, run: Run) -> "Detector":
    """Log a finished model to MLflow, and tell the user about it."""
    from vaeclip.detector.api import Detector

    saved = SavedModel.open(folder, LoadSettings.of({}))
    run.log_metrics({"validation": saved.card.validation})
    log_model(run, saved)
    for note in saved.card.notes:
        console.say(note)
    figures = ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in saved.card.validation.items())
    in_mlflow = f", and runs:/{run.id}/model in MLflow" if run.is_recording else ""
    console.say(f"Model (validation {figures}): {folder}{in_mlflow}")
    return Detector.from_saved(saved)
