"""`vaeclip finetune`: corpus -> store (for its split) -> prepared inputs on Ray Data -> Ray Train -> a checkpoint."""

import hashlib
import json
from contextlib import suppress
from functools import partial
from typing import Any

from vaeclip import storage
from vaeclip.corpus.finder import ImageFinder, TableImages
from vaeclip.corpus.label_tables import PossibleLabels
from vaeclip.corpus.posts import open_rows, read_posts
from vaeclip.corpus.rows import Rows, Source
from vaeclip.errors import VaeclipError
from vaeclip.features.checkpoint import Checkpoint, find_checkpoint
from vaeclip.jobs import cluster
from vaeclip.jobs.embed import corpus_inputs, embed_sources, encoder_pool, open_corpus
from vaeclip.jobs.train import label_inputs
from vaeclip.manifest import MANIFEST
from vaeclip.runtime import console
from vaeclip.runtime.tracking import Run, tracked
from vaeclip.settings import CorpusSettings, FinetuneSettings, LabelColumnSettings, MatcherSettings, SplitSettings
from vaeclip.store.outputs import Output
from vaeclip.store.parts import Store
from vaeclip.store.writer import Writer, writing


def finetune(corpus: storage.PathLike, out: storage.PathLike, **settings: Any) -> list[dict[str, Any]]:
    """Train the encoder on the pairs of `corpus`, and save it in `out` as a transformers checkpoint.

    Returns each epoch's figures. Epoch 0 is the starting weights, and `kept` marks the epoch that was saved.
    """
    chosen, corpus, out = FinetuneSettings.of(settings), storage.absolute(corpus), storage.absolute(out)
    sources, checkpoint = open_corpus(corpus, chosen), find_checkpoint(chosen.encoder)
    label_settings = chosen.model_copy(update=chosen.for_label_table())
    job = {
        "corpus": corpus,
        "posts or labels": _content(sources, chosen),
        "encoder": checkpoint.weights,
        "layers": chosen.layers,
        "precision": chosen.precision,
    }
    job |= chosen.only(CorpusSettings, SplitSettings, LabelColumnSettings, MatcherSettings)
    inputs = [corpus, *corpus_inputs(sources, checkpoint, chosen), *label_inputs(chosen)]
    with writing(out, "encoder", job, chosen.overwrite, inputs) as writer:
        damaged = writer.damaged(writer.intact())
        console.show_repairs(out, damaged)
        if damaged or not writer.is_finished():
            with tracked("finetune") as run:
                # Kept among the checkpoints, so that a job that fails later need not embed again.
                embedding = chosen.model_copy(update={"overwrite": True, "allow_removals": True})
                store = embed_sources(
                    corpus, sources, f"{writer.checkpoints}/store", checkpoint, embedding, on_start=writer.announce
                )
                history = _train(writer, store, sources[0], checkpoint, label_settings, run)
                writer.publish(history=history, started_from=checkpoint.describe())
                run.log_file(f"{out}/{MANIFEST}")
        writer.clear_work()
        history = Output.open(out, "encoder").manifest["history"]
    _show(history, out)
    return history


def _content(sources: list[Source], settings: FinetuneSettings) -> str:
    """A digest that changes with any post, image or label. Reading them takes little beside training on them."""
    total = hashlib.sha256()
    finder = ImageFinder(sources[0].root, settings.image_root, [source.name for source in sources])

    def add_posts(source: Source, rows: Rows | None = None) -> None:
        for post in read_posts(source, settings, TableImages(finder, source.name), rows)[1]:
            total.update(json.dumps(post).encode())

    for source in sources:
        rows = open_rows(source, settings)
        if len(sources) > 1 and PossibleLabels.recognise(source, rows, settings):
            total.update(f"{storage.file_checksum(source.url)}".encode())
            with suppress(VaeclipError):  # it may hold posts after all, and then their images count too
                add_posts(source)
        else:
            add_posts(source, rows)
    return storage.digest(total.hexdigest(), list(map(storage.file_checksum, label_inputs(settings))))


def _train(
    writer: Writer, store: Store, source: Source, checkpoint: Checkpoint, settings: FinetuneSettings, run: Run
) -> list[dict[str, Any]]:
    from vaeclip.jobs.workers import train_anywhere
    from vaeclip.training.finetuning import Finetuning, Preparer
    from vaeclip.training.selection import select

    selection, _, notes = select(store, settings, pairs_only=True)
    console.say("\n".join([*notes, selection.summary()]))
    scratch = f"{writer.checkpoints}/{selection.key}"
    plan = Finetuning.plan(selection, settings, checkpoint, source.root, scratch)

    here = settings.workers == 0
    shared = None if here else cluster.connect(writer.url, source.url, *settings.image_root)
    pending = [chunk for chunk in plan.chunks() if not plan.is_prepared(chunk)]
    with console.progress("prepare", len(pending), "chunks") as advance:
        for _ in cluster.map_tasks(pending, encoder_pool(partial(Preparer, plan), settings, here), on=shared):
            advance(1)
    storage.remove_tree(writer.draft)  # a stopped run may have saved other files than this one will
    with console.progress("finetune", settings.matcher_epochs + 1, "epochs") as advance:

        def report(record: dict[str, Any]) -> None:
            run.log_epoch(record)
            advance(1)

        return train_anywhere(settings, here, partial(plan.train, writer.draft), scratch, report, cpu_hungry=True)


def _show(history: list[dict[str, Any]], out: str) -> None:
    console.show_table(
        ("epoch", "loss", "clean share", "validation R@1: image to text", "text to image", ""),
        [
            (
                r["epoch"],
                r.get("loss"),
                r.get("clean_share"),
                f"{r['image_to_text_r1']:.1f}",
                f"{r['text_to_image_r1']:.1f}",
                "saved" * r["kept"],
            )
            for r in history
        ],
    )
    if any(record.get("clean_share") == 0 for record in history):
        console.say("In some epochs next to no pair reached --gmm-threshold, so the clean set was empty.")
    if history[0]["kept"]:
        console.say("No epoch beat the starting weights on validation data, so those were kept.")
    console.say(f"Encoder: {out}. Use it with --encoder.")
