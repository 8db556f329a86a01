"""`vaeclip score`: a store, or a corpus embedded first -> one part of scores for each of its parts."""

from functools import partial
from typing import Any

from vaeclip import storage
from vaeclip.encoder.checkpoint import find_checkpoint
from vaeclip.errors import VaeclipError
from vaeclip.jobs import cluster, console
from vaeclip.jobs.embed import embed_sources, open_corpus
from vaeclip.jobs.models import copy_model, open_model, read_card
from vaeclip.jobs.tracking import tracked
from vaeclip.settings import CorpusSettings, ScoreSettings, VerdictSettings
from vaeclip.store.outputs import Output, read_manifest
from vaeclip.store.parts import Store, entries, summarise_scores, total

_SMALL_POSTS = 100_000
_PARTS_A_TASK = 8


def score(source: storage.PathLike, model: storage.PathLike, out: storage.PathLike, **settings: Any) -> dict[str, Any]:
    """Write a score for every post of a corpus or a store into `out`. Returns the counts that it prints."""
    chosen = ScoreSettings.of(settings)
    source, out = storage.absolute(source), storage.absolute(out)
    store = Store(source) if read_manifest(source) else None
    sources = [] if store else open_corpus(source, chosen)
    opened = open_model(model)
    card = read_card(opened.url)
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
    output = Output.claim(out, "scores", job, chosen.overwrite)

    with tracked("score") as run:
        if checkpoint:
            # The embeddings stay, for resuming and for the next run. Their suffix hides them from Parquet readers.
            if "precision" not in chosen.model_fields_set and card["encoder"]["precision"] == "fp32":
                chosen = chosen.model_copy(update={"precision": "fp32"})
            output.save(complete=False)
            store = embed_sources(source, sources, f"{out}/_store", checkpoint, chosen, suffix=".embedded")
        assert store
        run.log_settings({"source": source, "model": model, "scores": out} | chosen.model_dump())
        parts = _score_parts(
            store, opened.url, output, chosen, share_model=":/" in str(model) and "://" not in str(model)
        )
        summary: dict[str, Any] = {
            "posts": store.rows,
            "status": total(parts, "status"),
            "predictions": total(parts, "predictions"),
        }
        console.say(f"Scored {store.rows:,} posts: {out}")
        console.show_counts("Status", summary["status"])
        if card["classes"]:
            console.show_counts("Predictions", summary["predictions"])
        run.log_metrics({"score": summary})

        for name in ("_review_queue.csv", "_changes.csv", "_model"):
            storage.remove(f"{out}/{name}")
        if chosen.top:
            from vaeclip.evaluation.review import review_queue

            storage.write(
                f"{out}/_review_queue.csv", review_queue(store, output, next(iter(card["classes"]), None), chosen.top)
            )
            console.say(f"Review queue: {out}/_review_queue.csv")
        if earlier:
            from vaeclip.evaluation.changes import compare_verdicts

            summary["changes"], changed = compare_verdicts(earlier, output)
            storage.write(f"{out}/_changes.csv", changed)
            console.show_table(
                ("old verdict", "new verdict", "posts"),
                [(m["old"], m["new"], f"{m['posts']:,}") for m in summary["changes"]],
            )
            console.say(f"Changed posts: {out}/_changes.csv")
    return summary


def _score_parts(
    store: Store, model: str, output: Output, settings: ScoreSettings, share_model: bool
) -> list[dict[str, Any]]:
    planned = {part["name"].rpartition(".")[0] + ".parquet": part for part in store.manifest["parts"]}
    existing = storage.listing(output.url).keys() & planned.keys()
    parts = {part["name"]: part for part in output.manifest.get("parts", []) if part["name"] in existing}
    pending = [(part["name"], name) for name, part in planned.items() if name not in existing]
    rows = sum(planned[name]["rows"] for _, name in pending)
    output.save(complete=False)
    if pending:
        shared = None
        if not cluster.stays_here(settings, rows <= _SMALL_POSTS):
            if share_model:  # it was downloaded to the driver's own disk
                copy_model(model, model := f"{output.url}/_model")
            shared = cluster.connect(output.url, store.url, model)
        verdict = VerdictSettings(**settings.only(VerdictSettings))
        threads = 1 if shared else None
        pool = cluster.Pool(partial(_scorer, store.url, model, output.url, verdict, threads), size=settings.workers)
        step = min(_PARTS_A_TASK, 1 + len(pending) // 16) if shared else 2 * _PARTS_A_TASK
        tasks = [pending[at : at + step] for at in range(0, len(pending), step)]
        with console.progress("score", rows, "posts") as advance:
            for some in cluster.spread(tasks, pool, on=shared):
                parts |= {part["name"]: part for part in some}
                advance(sum(part["rows"] for part in some))
    finished = entries(output.url, planned, parts, summarise_scores, ["status", "prediction"])
    output.finish(parts=finished)
    return finished


def _scorer(*arguments: Any) -> Any:
    from vaeclip.evaluation.scoring import PartScorer

    return PartScorer(*arguments)
