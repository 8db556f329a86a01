"""`vaeclip finetune`: corpus -> store (for its split) -> prepared inputs on Ray Data -> Ray Train -> a checkpoint."""

from functools import partial
from typing import Any

from vaeclip import storage
from vaeclip.encoder.checkpoint import find_checkpoint
from vaeclip.jobs import cluster, console
from vaeclip.jobs.embed import embed_sources, encoder_pool, open_corpus
from vaeclip.jobs.tracking import tracked
from vaeclip.settings import CorpusSettings, FinetuneSettings, MatcherSettings, SplitSettings
from vaeclip.store.outputs import Output


def finetune(corpus: storage.PathLike, out: storage.PathLike, **settings: Any) -> list[dict[str, Any]]:
    """Train the encoder on the pairs of `corpus`, and save it in `out` as a transformers checkpoint.

    Returns each epoch's figures. Epoch 0 is the starting weights, and `kept` marks the epoch that was saved.
    """
    chosen, corpus, out = FinetuneSettings.of(settings), storage.absolute(corpus), storage.absolute(out)
    sources, checkpoint = open_corpus(corpus, chosen), find_checkpoint(chosen.encoder)
    files = storage.digest([(source.name, source.size) for source in sources])
    job = {
        "corpus": corpus,
        "files": files,
        "encoder": checkpoint.weights,
        "layers": chosen.layers,
        "precision": chosen.precision,
    }
    output = Output.claim(
        out, "encoder", job | chosen.only(CorpusSettings, SplitSettings, MatcherSettings), chosen.overwrite
    )

    from vaeclip.jobs.workers import train_anywhere
    from vaeclip.training.finetuning import Finetuning, Preparer
    from vaeclip.training.selection import select

    if not output.complete:
        with tracked("finetune") as run:
            output.save(complete=False)
            store = embed_sources(
                corpus, sources, f"{out}/_training/store", checkpoint, chosen.model_copy(update={"overwrite": True})
            )
            selection, _, notes = select(
                store, chosen.model_copy(update={"id_column": None, "label_column": None}), pairs_only=True
            )
            console.say("\n".join([*notes, selection.summary()]))
            scratch = f"{out}/_training/{selection.key}"
            plan = Finetuning.plan(selection, chosen, checkpoint, sources[0].root, scratch)

            here = chosen.workers == 0
            shared = None if here else cluster.connect(out, sources[0].url)
            pending = [chunk for chunk in plan.chunks() if not storage.info(plan.url(chunk))]
            with console.progress("prepare", len(pending), "chunks") as advance:
                for _ in cluster.spread(pending, encoder_pool(partial(Preparer, plan), chosen, here), on=shared):
                    advance(1)
            with console.progress("finetune", chosen.matcher_epochs + 1, "epochs") as advance:

                def report(record: dict[str, Any]) -> None:
                    run.log_epoch(record)
                    advance(1)

                history = train_anywhere(chosen, here, partial(plan.train, out), scratch, report, cpu_hungry=True)
            output.finish(history=history, started_from=checkpoint.describe())
            run.log_file(f"{out}/_manifest.json")
    _show(output.manifest["history"], out)
    return output.manifest["history"]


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
