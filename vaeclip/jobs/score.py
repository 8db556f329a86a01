"""`vaeclip score`: a store, or a corpus embedded first -> one part of scores for each of its parts."""

from functools import partial
from typing import Any

from vaeclip import storage
from vaeclip.errors import VaeclipError
from vaeclip.features.checkpoint import find_checkpoint
from vaeclip.jobs import cluster
from vaeclip.jobs.embed import corpus_inputs, embed_sources, open_corpus
from vaeclip.jobs.models import copy_model, open_model, read_card
from vaeclip.manifest import read_manifest
from vaeclip.runtime import console
from vaeclip.runtime.tracking import tracked
from vaeclip.settings import CorpusSettings, ScoreSettings, VerdictSettings
from vaeclip.store.outputs import Output
from vaeclip.store.parts import PartToScore, Store, summarise_scores, total
from vaeclip.store.resume import earlier_work, publish_parts
from vaeclip.store.sheets import remove_unedited_sheets, save_sheet
from vaeclip.store.writer import Writer, writing

_SMALL_POSTS = 100_000
_PARTS_A_TASK = 8
_QUEUE, _CHANGES = "_review_queue.csv", "_changes.csv"


def score(source: storage.PathLike, model: storage.PathLike, out: storage.PathLike, **settings: Any) -> dict[str, Any]:
    """Write a score for every post of a corpus or a store into `out`. Returns the counts that it prints."""
    chosen = ScoreSettings.of(settings)
    source, out = storage.absolute(source), storage.absolute(out)
    store = Store(source) if _is_meant_as_store(source) else None
    sources = [] if store else open_corpus(source, chosen)
    opened = open_model(model, chosen.allow_fusion)
    card = read_card(opened)
    earlier = Output.open(storage.absolute(chosen.compare), "scores") if chosen.compare else None
    if earlier and earlier.url == out:
        raise VaeclipError("--compare names the folder that --out would replace. Choose another --out.")
    if not card["classes"] and (chosen.prevalence or chosen.threshold is not None):
        raise VaeclipError("This model was trained without labels, so --prevalence and --threshold do not apply.")
    if store:
        store.check_encoder(opened)
    checkpoint = (
        None if store else find_checkpoint(chosen.encoder or card["encoder"]["name"], card["encoder"]["weights"])
    )
    job = {
        "source": source,
        "model": opened.manifest["id"],
        "prevalence": chosen.prevalence,
        "threshold": chosen.threshold,
    }
    job |= {} if store else chosen.only(CorpusSettings) | {"precision": chosen.precision}
    inputs = [source, opened.url, earlier.url if earlier else None]
    inputs += corpus_inputs(sources, checkpoint, chosen) if checkpoint else []

    with writing(out, "scores", job, chosen.overwrite, inputs) as writer, tracked("score") as run:
        replaces_other_job = not writer.same_job
        if checkpoint:
            # The embeddings stay, for resuming and for the next run. Their suffix hides them from Parquet readers.
            if "precision" not in chosen.model_fields_set and card["encoder"]["precision"] == "fp32":
                chosen = chosen.model_copy(update={"precision": "fp32"})
            store = embed_sources(
                source, sources, f"{out}/_store", checkpoint, chosen, ".embedded", on_start=writer.announce
            )
        assert store
        if not checkpoint and not chosen.overwrite:
            _refuse_other_store(writer, store)
        run.log_settings({"source": source, "model": model, "scores": out} | chosen.model_dump())
        before = (writer.manifest or {}).get("parts")
        _score_parts(store, opened, writer, chosen, card, share_model=":/" in str(model) and "://" not in str(model))
        if replaces_other_job:
            remove_unedited_sheets(writer)
        scores = Output.open(out, "scores")
        parts = scores.manifest["parts"]
        summary: dict[str, Any] = {
            "posts": store.rows,
            "status": total(parts, "status"),
            "predictions": total(parts, "predictions"),
        }
        console.say(f"Scored {store.rows:,} posts: {out}")
        console.show_counts("Status", summary["status"])
        if card["classes"]:
            console.show_counts(f"Predictions (real class: {card['classes'][0]})", summary["predictions"])
        run.log_metrics({"score": summary})

        if chosen.top:
            from vaeclip.review.queue import review_queue

            queue = review_queue(store, scores, next(iter(card["classes"]), None), chosen.top)
            _save(writer, "Review queue", _QUEUE, queue)
        if earlier:
            from vaeclip.review.changes import compare_verdicts

            summary["changes"], changed = compare_verdicts(earlier, scores)
            console.show_table(
                ("old verdict", "new verdict", "posts"),
                [(m["old"], m["new"], f"{m['posts']:,}") for m in summary["changes"]],
            )
            _save(writer, "Changed posts", _CHANGES, changed)
        for name, renewed in ((_QUEUE, chosen.top), (_CHANGES, earlier)):
            if not renewed and (replaces_other_job or parts != before) and storage.info(f"{out}/{name}"):
                console.say(f"Kept {out}/{name}, which was made from earlier scores.")
    return summary


def _is_meant_as_store(source: str) -> bool:
    """A corpus's folder may hold a report too. Any other output is a store or a mistake, which `Store` names."""
    manifest = read_manifest(source)
    if manifest is None:
        return False
    return manifest["kind"] not in ("audit", "evaluation") or read_manifest(f"{source}/store") is not None


def _refuse_other_store(writer: Writer, store: Store) -> None:
    """A store that has only moved still has every part that was scored."""
    if writer.moved and writer.present() - store.derived_parts().keys():
        raise writer.other_job_error(["source"])


def _score_parts(
    store: Store, model: Output, writer: Writer, settings: ScoreSettings, card: dict[str, Any], share_model: bool
) -> None:
    planned, earlier = store.derived_parts(), earlier_work(writer, summarise_scores)
    console.show_repairs(writer.url, [name for name in earlier.damaged if name in planned])
    checksums = {name: store.output.checksum(part["name"]) for name, part in planned.items()}
    # A part is scored again if the store's part has been, as after a repair or with another precision.
    parts = {name: part for name, part in earlier.entries.items() if part.get("source") == checksums.get(name, "")}
    targets = writer.begin(planned)
    for name, url in earlier.urls.items():  # an outdated part in the draft must not be published in place of the new
        if name not in parts and storage.is_within(url, writer.draft):
            storage.remove_file(url)
    pending = [
        PartToScore(f"{store.url}/{part['name']}", checksums[name], name, targets[name])
        for name, part in planned.items()
        if name not in parts
    ]
    rows = sum(planned[task.name]["rows"] for task in pending)
    if pending:
        shared, model_url = None, model.url
        if not cluster.stays_here(settings, rows <= _SMALL_POSTS):
            if share_model:  # it was downloaded to the driver's own disk
                copy_model(model, model_url := f"{writer.scratch}/model")
            shared = cluster.connect(writer.url, store.url, model_url)
        verdict = VerdictSettings(**settings.only(VerdictSettings))
        threads = 1 if shared else None
        # The user has allowed this fusion, or `open_model` would have refused it.
        scorer = partial(_scorer, model_url, card["settings"]["fusion"], verdict, threads)
        step = min(_PARTS_A_TASK, 1 + len(pending) // 16) if shared else 2 * _PARTS_A_TASK
        tasks = [pending[at : at + step] for at in range(0, len(pending), step)]
        with console.progress("score", rows, "posts") as advance:
            for some in cluster.map_tasks(tasks, cluster.Pool(scorer, size=settings.workers), on=shared):
                writer.lock.check_cheaply()
                parts |= {part["name"]: part for part in some}
                advance(sum(part["rows"] for part in some))
    publish_parts(writer, [parts[name] for name in planned], {})


def _save(writer: Writer, title: str, name: str, content: bytes) -> None:
    if kept_as := save_sheet(writer, name, content):
        console.say(f"The earlier {name} may hold someone's edits, and is kept as {kept_as}")
    console.say(f"{title}: {writer.url}/{name}")


def _scorer(*arguments: Any) -> Any:
    from vaeclip.evaluation.scoring import PartScorer

    return PartScorer(*arguments)
