"""`vaeclip train`: store -> selected and split posts -> both stages on Ray Train -> a saved model."""

import hashlib
from functools import partial
from typing import TYPE_CHECKING, Any

from vaeclip import storage
from vaeclip.jobs import cluster, console
from vaeclip.jobs.models import log_model, read_card
from vaeclip.jobs.tracking import Run, tracked
from vaeclip.settings import ModelSettings, TrainSettings
from vaeclip.store.outputs import Output
from vaeclip.store.parts import Store, total, write_part

if TYPE_CHECKING:
    import pyarrow as pa

    from vaeclip.detector import Detector
    from vaeclip.training.selection import Selection

_SMALL_POSTS = 5000


def train(store: storage.PathLike, out: storage.PathLike, **settings: Any) -> "Detector":
    """Train a detector on the labelled posts of `store`, or the matcher alone if it has none, and save it in `out`."""
    chosen = TrainSettings.of(settings)
    selection, posts, job = prepare(Store(store), chosen)
    output = Output.claim(storage.absolute(out), "model", job, chosen.overwrite)
    with tracked("train") as run:
        run.log_settings({"store": selection.store.url, "model": output.url} | chosen.model_dump())
        if output.complete:
            console.say(f"{output.url} already holds this job's model.")
        else:
            output.save(complete=False)
            train_into(output, selection, posts, chosen, f"{output.url}/_training", run)
        if run.name == "train":
            console.show_counts("Status", total(selection.store.manifest["parts"], "status"))
        return announce(output, run)


def prepare(store: Store, settings: TrainSettings) -> tuple["Selection", "pa.Table", dict[str, Any]]:
    """The posts to train on, and what tells this job from another."""
    from vaeclip.training.selection import select

    selection, posts, notes = select(store, settings)
    for note in notes:
        console.say(note)
    console.say(selection.summary())
    return (
        selection,
        posts,
        {"posts, labels or split": selection.key, "seed": settings.seed} | settings.only(ModelSettings),
    )


def train_into(
    output: Output,
    selection: "Selection",
    posts: "pa.Table",
    settings: TrainSettings,
    scratch: str,
    run: Run,
    small: int = _SMALL_POSTS,
) -> None:
    from vaeclip.jobs.workers import train_anywhere
    from vaeclip.training.loop import Record
    from vaeclip.training.saving import train_and_save

    work = partial(train_and_save, selection, settings, output.url)
    here = cluster.stays_here(settings, len(selection.rows) <= small)
    if not here:
        cluster.connect(output.url, selection.store.url)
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

        train_anywhere(settings, here, work, scratch, report)
    write_part(f"{output.url}/posts.parquet", posts)
    identity = hashlib.sha256(storage.read(f"{output.url}/weights.safetensors")).hexdigest()
    output.finish(id=storage.digest(identity, output.manifest["job"]), encoder=selection.store.encoder)


def announce(output: Output, run: Run) -> "Detector":
    from vaeclip.detector import Detector

    card = read_card(output.url)
    run.log_metrics({"validation": card["validation"]})
    log_model(run, output.url)
    for note in card["notes"]:
        console.say(note)
    figures = ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in card["validation"].items())
    console.say(f"Model (validation {figures}): {output.url}, and runs:/{run.id}/model in MLflow")
    return Detector.load(output.url)
