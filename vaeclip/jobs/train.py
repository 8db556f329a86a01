"""`vaeclip train`: store -> selected and split posts -> both stages on Ray Train -> a saved model."""

import hashlib
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from vaeclip import storage
from vaeclip.corpus.sources import find_sources
from vaeclip.errors import DamagedFile
from vaeclip.jobs import cluster
from vaeclip.jobs.models import log_model
from vaeclip.plugins import refuse_unfindable_fusion
from vaeclip.runtime import console
from vaeclip.runtime.tracking import Run, tracked
from vaeclip.settings import LabelSettings, ModelSettings, TrainSettings
from vaeclip.store.outputs import Output
from vaeclip.store.parts import Store, total, write_part
from vaeclip.store.writer import Writer, writing

if TYPE_CHECKING:
    import pyarrow as pa

    from vaeclip.detector import Detector
    from vaeclip.training.selection import Selection

_SMALL_POSTS = 5000


def train(store: storage.PathLike, out: storage.PathLike, **settings: Any) -> "Detector":
    """Train a detector on the labelled posts of `store`, or the matcher alone if it has none, and save it in `out`."""
    chosen, opened = TrainSettings.of(settings), Store(store)
    selection, posts, job = prepare(opened, chosen)
    inputs = [opened.url, *label_inputs(chosen)]
    with writing(storage.absolute(out), "model", job, chosen.overwrite, inputs) as writer, tracked("train") as run:
        run.log_settings({"store": opened.url, "model": writer.url} | chosen.model_dump())
        if holds_model(writer):
            console.say(f"{writer.url} already holds this job's model.")
            writer.clear_work()
        else:
            writer.begin()
            writer.publish(**train_into(writer, selection, posts, chosen, run))
        if run.name == "train":
            console.show_counts("Status", total(opened.manifest["parts"], "status"))
        return announce(writer.url, run)


def label_inputs(settings: LabelSettings) -> list[str]:
    return [source.url for source in find_sources(storage.absolute(settings.labels))] if settings.labels else []


def check_fusion(name: str) -> None:
    """A custom fusion is imported before any work, so a wrong name costs nothing and the job may load its own model."""
    if ":" in name:
        refuse_unfindable_fusion(name)

        from vaeclip.model.fusion import find_fusion

        find_fusion(name)


def prepare(store: Store, settings: TrainSettings) -> tuple["Selection", "pa.Table", dict[str, Any]]:
    """The posts to train on, and what tells this job from another."""
    from vaeclip.training.selection import select

    check_fusion(settings.fusion)
    selection, posts, notes = select(store, settings)
    for note in notes:
        console.say(note)
    console.say(selection.summary())
    return (
        selection,
        posts,
        {"posts, labels or split": selection.key, "seed": settings.seed} | settings.only(ModelSettings),
    )


def holds_model(writer: Writer) -> bool:
    """Whether this job's model is finished and whole. A damaged one is trained again."""
    from vaeclip.detector import Detector

    if not writer.is_finished():
        return False
    damaged = writer.damaged(writer.intact())
    console.show_repairs(writer.url, damaged)
    if not damaged:
        with suppress(DamagedFile):  # a model from before 0.3.0 has no checksums, so only loading it shows damage
            Detector.load(writer.url)
            return True
    return False


def train_into(
    writer: Writer,
    selection: "Selection",
    posts: "pa.Table",
    settings: TrainSettings,
    run: Run,
    small: int = _SMALL_POSTS,
) -> dict[str, Any]:
    """Write a model's files into the draft. Returns the fields of its manifest."""
    from vaeclip.jobs.workers import train_anywhere
    from vaeclip.training.loop import Record
    from vaeclip.training.saving import train_and_save

    work = partial(train_and_save, selection, settings, writer.draft)
    here = cluster.stays_here(settings, len(selection.rows) <= small)
    if not here:
        cluster.connect(writer.url, selection.store.url)
    epochs = settings.matcher_epochs + 1
    if selection.classes:
        epochs = settings.folds * (
            settings.matcher_epochs * settings.matcher
            + settings.style_epochs * (settings.style != "none")
            + settings.epochs
        )
    with console.progress("train", epochs, "epochs") as advance:

        def report(record: Record) -> None:
            run.log_epoch(record)
            advance(1)

        train_anywhere(settings, here, work, writer.checkpoints, report)
    write_part(f"{writer.draft}/posts.parquet", posts)
    identity = hashlib.sha256(storage.read(f"{writer.draft}/weights.safetensors")).hexdigest()
    return {"id": storage.digest(identity, writer.job), "encoder": selection.store.encoder}


def announce(model: str, run: Run) -> "Detector":
    from vaeclip.detector import Detector

    detector = Detector.load(model)
    run.log_metrics({"validation": detector.card["validation"]})
    log_model(run, Output.open(model, "model"))
    for note in detector.card["notes"]:
        console.say(note)
    figures = ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in detector.card["validation"].items())
    in_mlflow = f", and runs:/{run.id}/model in MLflow" if run.is_recording else ""
    console.say(f"Model (validation {figures}): {model}{in_mlflow}")
    return detector
