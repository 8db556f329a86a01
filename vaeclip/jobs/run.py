"""`vaeclip run`: embed, train, evaluate and score, as one MLflow run."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

from vaeclip import storage
from vaeclip.corpus.label_tables import label_files, read_label_tables
from vaeclip.corpus.labels import order_classes, refuse_small_classes
from vaeclip.corpus.opening import open_corpus
from vaeclip.detector.settings import VerdictSettings
from vaeclip.features.checkpoint import find_checkpoint
from vaeclip.jobs.embed import Embedding
from vaeclip.jobs.evaluate import evaluate
from vaeclip.jobs.score import score
from vaeclip.jobs.settings import EvaluateSettings, JobSettings, RunSettings, TrainSettings
from vaeclip.jobs.train import check_plugins, train
from vaeclip.review.settings import QueueSettings
from vaeclip.runtime.tracking import tracked
from vaeclip.store.parts import add_counts
from vaeclip.store.planning import Plan
from vaeclip.store.reader import stored_column
from vaeclip.store.writer import refuse_inputs_inside, reserve


def run(corpus: storage.PathLike, out: storage.PathLike, **settings: Any) -> dict[str, Any]:
    """Write store/, model/, scores/, metrics.json and report.html under `out`. Returns the metrics."""
    return run_steps(storage.absolute(corpus), storage.absolute(out), RunSettings.of(settings))


def run_steps(corpus: str, out: str, chosen: RunSettings, corpus_is_ours: bool = False) -> dict[str, Any]:
    """`corpus_is_ours` lets the demo keep its own corpus beside its results."""
    store, model, scores = (f"{out}/{name}" for name in ("store", "model", "scores"))
    opened, labels = open_corpus(corpus, chosen), label_files(chosen)
    check_plugins(chosen)
    embedding = Embedding(opened, find_checkpoint(chosen.encoder), chosen)
    if not corpus_is_ours:
        refuse_inputs_inside(out, [*embedding.inputs(), *labels])

    with ExitStack() as held, tracked("run"):
        # All four folders are checked and held first, so that none is replaced by a run that another would refuse.
        for url, kind in ((out, "evaluation"), (store, "store"), (model, "model"), (scores, "scores")):
            held.enter_context(reserve(url, kind))
        embedding.write_store(store, check=partial(_check, corpus, chosen))
        train(store, model, **chosen.only(TrainSettings) | chosen.for_label_table())
        metrics = evaluate(store, model, out, **chosen.only(EvaluateSettings) | chosen.for_label_table())
        score(store, model, scores, **chosen.only(JobSettings, VerdictSettings, QueueSettings))
    return metrics


def _check(corpus: str, settings: RunSettings, plan: Plan) -> None:
    """What training or evaluation would refuse, refused before the wait for the encoder."""
    for column in filter(None, (settings.split_by, settings.slice_by)):
        stored_column(column, plan.carried, corpus)
    counts = add_counts(shard.labels for shard in plan.parts.values())
    headers = plan.headers["label"]
    if settings.labels:
        tables = list(read_label_tables(settings.model_copy(update=settings.for_label_table()), plan.headers["id"]))
        if counts:  # which labels remain is known only once the table has been joined with the posts
            return
        counts = Counter(label for table in tables for label in table.labels)
        headers = [table.header for table in tables]
    if counts:
        order_classes(counts, settings.real_label, headers)
        if not settings.labels:  # a row of a table may label many posts, or none
            refuse_small_classes(counts)
