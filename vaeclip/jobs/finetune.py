"""`vaeclip finetune`: corpus -> store (for its split) -> prepared inputs on Ray Data -> Ray Train -> a checkpoint."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from vaeclip import hashing, storage
from vaeclip.copies.settings import SplitSettings
from vaeclip.corpus.label_tables import label_files
from vaeclip.corpus.opening import content_digest, open_corpus
from vaeclip.corpus.settings import CorpusSettings, LabelColumnSettings
from vaeclip.features.checkpoint import find_checkpoint
from vaeclip.jobs.embed import Embedding
from vaeclip.jobs.settings import FinetuneSettings
from vaeclip.manifest import MANIFEST, EncoderManifest
from vaeclip.papers.settings import MatcherSettings
from vaeclip.runtime import console
from vaeclip.runtime.placement import Step
from vaeclip.runtime.pools import encoder_pool, map_tasks
from vaeclip.runtime.tracking import Run, showing_epochs, tracked
from vaeclip.store.outputs import open_output
from vaeclip.store.writer import Writer, writing
from vaeclip.training.notes import matcher_notes


def finetune(
    corpus: storage.PathLike, out: storage.PathLike, *, callbacks: Sequence[Any] = (), **settings: Any
) -> list[dict[str, Any]]:
    """Train the encoder on the pairs of `corpus`, and save it in `out` as a transformers checkpoint.

    Returns each epoch's figures. Epoch 0 is the starting weights, and `kept` marks the epoch that was saved.
    `callbacks` are `ray.train.UserCallback`s.
    """
    chosen, out = FinetuneSettings.of(settings), storage.absolute(out)
    chosen.check_callbacks(callbacks)
    opened, checkpoint = open_corpus(corpus, chosen), find_checkpoint(chosen.encoder)
    # The store is only this job's scratch, so nothing in it needs protecting.
    embedding = Embedding(opened, checkpoint, chosen.model_copy(update={"overwrite": True, "allow_removals": True}))
    labels = label_files(chosen)
    content = content_digest(opened, chosen, chosen.image_root)
    job = {
        "corpus": opened.url,
        "posts or labels": hashing.digest(content, list(map(storage.file_checksum, labels))),
        "encoder": checkpoint.weights,
        "layers": chosen.layers,
        "precision": chosen.precision,
    }
    job |= chosen.only(CorpusSettings, SplitSettings, LabelColumnSettings, MatcherSettings)

    with writing(out, "encoder", job, chosen.overwrite, [*embedding.inputs(), *labels]) as writer:
        damaged = writer.damaged(writer.intact())
        console.show_repairs(out, damaged)
        if damaged or not writer.is_finished():
            with tracked("finetune") as run:
                history = _train_into_draft(writer, embedding, chosen, run, callbacks)
                writer.publish(EncoderManifest(history=history, started_from=checkpoint.identity()))
                run.log_file(f"{out}/{MANIFEST}")
        writer.clear_work()
        history = open_output(out, EncoderManifest).manifest.history
    _show(history, out)
    return history


def _train_into_draft(
    writer: Writer, embedding: Embedding, settings: FinetuneSettings, run: Run, callbacks: Sequence[Any]
) -> list[dict[str, Any]]:
    # The store lies among the checkpoints, so that a job that fails later need not embed again.
    store = embedding.write_store(f"{writer.checkpoints}/store", inside_output=True, on_start=writer.announce)

    from vaeclip.runtime.train import Training, run_training
    from vaeclip.training.finetuning import finetune_encoder
    from vaeclip.training.prepared import ChunkWriter, PreparedPairs
    from vaeclip.training.selection import select

    selection, _, notes = select(store, settings.model_copy(update=settings.for_label_table()), pairs_only=True)
    console.say("\n".join([*notes, selection.summary()]))
    folder = f"{writer.checkpoints}/{selection.digest}"
    prepared = PreparedPairs.plan(
        selection, embedding.checkpoint, settings.layers, root=embedding.corpus.root, folder=folder
    )

    placement = embedding.place(Step.FINETUNE, len(selection.rows), writer.url)
    pending = [chunk for chunk in prepared.chunks() if not prepared.is_written(chunk)]
    with console.progress("prepare", len(pending), "chunks") as advance:
        for _ in map_tasks(pending, encoder_pool(partial(ChunkWriter, prepared), placement), placement=placement):
            advance(1)

    storage.remove_tree(writer.draft)  # a stopped run may have saved other files than this one will
    work = partial(
        finetune_encoder, prepared, writer.draft, settings=settings, seed=settings.seed, precision=settings.precision
    )
    with showing_epochs(run, "finetune", settings.matcher_epochs + 1) as report:
        training = Training(work=work, checkpoints=folder, report=report, callbacks=callbacks)
        return run_training(training, placement, needs_many_cpus=True)


def _show(history: list[dict[str, Any]], out: str) -> None:
    def row(record: dict[str, Any]) -> list[Any]:
        recalls = (f"{record[name]:.1f}" for name in ("image_to_text_r1", "text_to_image_r1"))
        return [
            record["epoch"],
            record.get("loss"),
            record.get("clean_share"),
            *recalls,
            "saved" if record["kept"] else "",
        ]

    header = ("epoch", "loss", "clean share", "validation R@1: image to text", "text to image", "")
    console.show_table(header, map(row, history))
    console.say("\n".join([*matcher_notes(history), f"Encoder: {out}. Use it with --encoder."]))
