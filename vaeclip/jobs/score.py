"""`vaeclip score`: a store, or a corpus embedded first -> one part of scores for each of its parts."""

from functools import partial
from typing import Any

from vaeclip import hashing, storage
from vaeclip.corpus.opening import open_corpus
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.detector.card import SavedModel
from vaeclip.detector.settings import VerdictSettings
from vaeclip.detector.verdicts import MATCHES_SUFFIX, GivenVerdicts
from vaeclip.errors import VaeclipError
from vaeclip.features.checkpoint import find_checkpoint
from vaeclip.jobs.embed import Embedding
from vaeclip.jobs.settings import ScoreSettings
from vaeclip.jobs.verdicts import VerdictSources
from vaeclip.manifest import ScoresManifest
from vaeclip.runtime import console
from vaeclip.runtime.placement import Step, place, runs_on_ray
from vaeclip.runtime.pools import Pool, Worker, in_bundles, map_tasks
from vaeclip.runtime.registry import copy_model, is_mlflow_uri, open_model
from vaeclip.runtime.tracking import tracked
from vaeclip.store.derived import DerivedParts, refuse_other_store, summarise_scores_part
from vaeclip.store.outputs import Output, open_output
from vaeclip.store.parts import add_counts
from vaeclip.store.reader import Store, derived_name, is_meant_as_store
from vaeclip.store.sheets import remove_unedited_sheets, save_sheet
from vaeclip.store.writer import Writer, writing

_QUEUE, _CHANGES = "_review_queue.csv", "_changes.csv"


def score(source: storage.PathLike, model: storage.PathLike, out: storage.PathLike, **settings: Any) -> dict[str, Any]:
    """Write a score for every post of a corpus or a store into `out`. Returns the counts that it prints."""
    chosen, source, out = ScoreSettings.of(settings), storage.absolute(source), storage.absolute(out)
    posts = Store(source) if is_meant_as_store(source) else open_corpus(source, chosen)
    saved = open_model(model, chosen)
    to_compare = _open_earlier_scores(chosen.compare, out) if chosen.compare else None
    needs_classes = chosen.prevalence or chosen.threshold is not None or chosen.labels or chosen.known
    if saved.card.is_matcher_only and needs_classes:
        raise VaeclipError(
            "This model was trained without labels, so --prevalence, --threshold, --labels and --known do not apply."
        )
    verdict_sources = VerdictSources.open(chosen, reads_corpus=not isinstance(posts, Store))

    job = {"source": source, "model": saved.id} | chosen.only(VerdictSettings)
    inputs = [source, saved.url, to_compare.url if to_compare else None, *verdict_sources.inputs()]
    to_score: Store | Embedding
    if isinstance(posts, Store):
        posts.check_encoder(saved.output)
        to_score = posts
    else:
        encoder = saved.card.encoder
        checkpoint = find_checkpoint(chosen.encoder or encoder.name, encoder.weights)
        to_score = Embedding(posts, checkpoint, chosen.preferring_fp32() if encoder.precision == "fp32" else chosen)
        job |= chosen.only(CorpusSettings) | {"precision": chosen.precision}
        inputs += to_score.inputs()

    with writing(out, "scores", job, chosen.overwrite, inputs) as writer, tracked("score") as run:
        replaces_other_job = not writer.same_job
        if isinstance(to_score, Embedding):  # the embeddings stay, for resuming and for the next run
            store = to_score.write_store(f"{out}/_store", inside_output=True, on_start=writer.announce)
        else:
            store = to_score
            refuse_other_store(writer, store, chosen.overwrite)
        run.log_settings({"source": source, "model": model, "scores": out} | chosen.model_dump())

        parts_before = writer.manifest.parts if isinstance(writer.manifest, ScoresManifest) else None
        _score_parts(store, saved, verdict_sources, writer, chosen, is_downloaded=is_mlflow_uri(model))
        scores = open_output(out, ScoresManifest)
        summary = _summarise(scores, saved)
        run.log_metrics({"score": summary})

        if replaces_other_job:
            remove_unedited_sheets(writer)
        if chosen.top:
            _write_queue(writer, store, scores, saved, chosen.top)
        if to_compare:
            summary["changes"] = _write_changes(writer, to_compare, scores)
        scores_changed = replaces_other_job or scores.manifest.parts != parts_before
        for name, is_renewed in ((_QUEUE, chosen.top), (_CHANGES, to_compare)):
            if scores_changed and not is_renewed and storage.info(f"{out}/{name}"):
                console.say(f"Kept {out}/{name}, which was made from earlier scores.")
    return summary


def _open_earlier_scores(folder: str, out: str) -> Output[ScoresManifest]:
    earlier = open_output(storage.absolute(folder), ScoresManifest)
    if earlier.url == out:
        raise VaeclipError("--compare names the folder that --out would replace. Choose another --out.")
    return earlier


def _score_parts(
    store: Store,
    model: SavedModel,
    sources: VerdictSources,
    writer: Writer,
    settings: ScoreSettings,
    is_downloaded: bool,
) -> None:
    given, matches = sources.read(store, model.card.classes, writer.url)
    digest = given.digest()

    def verdicts_for(part: str) -> str:
        return hashing.digest(digest, matches and matches.checksum(derived_name(part, MATCHES_SUFFIX)))

    parts = DerivedParts(store, writer, summarise_scores_part, other_input=verdicts_for)
    console.show_repairs(writer.url, parts.damaged)
    if rows := parts.rows_to_do:
        if is_downloaded and runs_on_ray(Step.SCORE, rows, settings):  # it lies on the driver's own disk
            model = copy_model(model, f"{writer.scratch}/model")
        placement = place(Step.SCORE, rows, settings, out=writer.url, inputs=[store.url, model.url])
        verdict = VerdictSettings(**settings.only(VerdictSettings))
        pool = Pool(partial(_scorer, model, verdict, given, 1 if placement.on_ray else None), size=settings.workers)
        with console.progress("score", rows, "posts") as advance:
            for written in map_tasks(in_bundles(parts.tasks, placement), pool, placement=placement):
                advance(parts.add(written))
    parts.publish(ScoresManifest)


def _scorer(model: SavedModel, verdict: VerdictSettings, given: GivenVerdicts, threads: int | None) -> Worker:
    """It imports torch where it runs, which spares the driver several seconds."""
    from vaeclip.detector.scoring import PartScorer

    return PartScorer(model, verdict, given, threads)


def _summarise(scores: Output[ScoresManifest], model: SavedModel) -> dict[str, Any]:
    parts = scores.manifest.parts
    posts = sum(part.rows for part in parts)
    status = add_counts(part.status for part in parts)
    predictions = add_counts(part.predictions for part in parts)
    console.say(f"Scored {posts:,} posts: {scores.url}")
    console.show_counts("Status", status)
    if not model.card.is_matcher_only:
        console.show_counts(f"Predictions (real class: {model.card.classes[0]})", predictions)
    return {"posts": posts, "status": status, "predictions": predictions}


def _write_queue(writer: Writer, store: Store, scores: Output[ScoresManifest], model: SavedModel, top: int) -> None:
    from vaeclip.review.queue import review_queue

    _save(writer, "Review queue", _QUEUE, review_queue(store, scores, model.card.ranked_by, top))


def _write_changes(writer: Writer, old: Output[ScoresManifest], new: Output[ScoresManifest]) -> list[dict[str, Any]]:
    from vaeclip.review.changes import compare_verdicts

    moves, sheet = compare_verdicts(old, new)
    rows = [(move["old"], move["new"], f"{move['posts']:,}") for move in moves]
    console.show_table(("old verdict", "new verdict", "posts"), rows)
    _save(writer, "Changed posts", _CHANGES, sheet)
    return moves


def _save(writer: Writer, title: str, name: str, content: bytes) -> None:
    if kept_as := save_sheet(writer, name, content):
        console.say(f"The earlier {name} may hold someone's edits, and is kept as {kept_as}")
    console.say(f"{title}: {writer.url}/{name}")
