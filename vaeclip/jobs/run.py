"""`vaeclip run`: embed, train, evaluate and score, as one MLflow run."""

from functools import partial
from typing import Any

from vaeclip import storage
from vaeclip.corpus.labels import order_classes
from vaeclip.corpus.sources import find_sources
from vaeclip.encoder.checkpoint import find_checkpoint
from vaeclip.jobs.embed import embed_sources, open_corpus
from vaeclip.jobs.evaluate import evaluate
from vaeclip.jobs.score import score
from vaeclip.jobs.tracking import tracked
from vaeclip.jobs.train import train
from vaeclip.settings import EvaluateSettings, JobSettings, RunSettings, TrainSettings, VerdictSettings
from vaeclip.store.parts import stored_column
from vaeclip.store.plan import Shard


def run(corpus: storage.PathLike, out: storage.PathLike, **settings: Any) -> dict[str, Any]:
    """Write store/, model/, scores/, metrics.json and report.html under `out`. Returns the metrics."""
    chosen, out = RunSettings.of(settings), storage.absolute(out)
    corpus, store, model = storage.absolute(corpus), f"{out}/store", f"{out}/model"
    sources = open_corpus(corpus, chosen)
    if chosen.labels:
        find_sources(storage.absolute(chosen.labels))
    # Here the column options describe the corpus, so a --labels table must use the usual names.
    for_labels = {"id_column": None, "label_column": None}
    with tracked("run"):
        embed_sources(
            corpus, sources, store, find_checkpoint(chosen.encoder), chosen, check=partial(_check, corpus, chosen)
        )
        train(store, model, **chosen.only(TrainSettings) | for_labels)
        metrics = evaluate(store, model, out, **chosen.only(EvaluateSettings) | for_labels)
        score(store, model, f"{out}/scores", **chosen.only(JobSettings, VerdictSettings))
    return metrics


def _check(corpus: str, settings: RunSettings, shards: list[Shard]) -> None:
    """What training or evaluation would refuse, refused before the wait for the encoder."""
    for column in filter(None, (settings.split_by, settings.slice_by)):
        stored_column(column, sorted({name for shard in shards for name in shard.carried}), corpus)
    labels = {label for shard in shards for label in shard.labels}
    if labels and not settings.labels:
        order_classes(labels, settings.real_label)
