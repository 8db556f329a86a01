"""`vaeclip run`: embed, train, evaluate and score, as one MLflow run."""

from typing import Any

from vaeclip import storage
from vaeclip.jobs.embed import embed
from vaeclip.jobs.evaluate import evaluate
from vaeclip.jobs.score import score
from vaeclip.jobs.tracking import tracked
from vaeclip.jobs.train import train
from vaeclip.settings import EmbedSettings, EvaluateSettings, JobSettings, RunSettings, TrainSettings, VerdictSettings


def run(corpus: storage.PathLike, out: storage.PathLike, **settings: Any) -> dict[str, Any]:
    """Write store/, model/, scores/, metrics.json and report.html under `out`. Returns the metrics."""
    chosen, out = RunSettings.of(settings), storage.absolute(out)
    store, model = f"{out}/store", f"{out}/model"
    # Here the column options describe the corpus, so a --labels table must use the usual names.
    for_labels = {"id_column": None, "label_column": None}
    with tracked("run"):
        embed(corpus, store, **chosen.only(EmbedSettings))
        train(store, model, **chosen.only(TrainSettings) | for_labels)
        metrics = evaluate(store, model, out, **chosen.only(EvaluateSettings) | for_labels)
        score(store, model, f"{out}/scores", **chosen.only(JobSettings, VerdictSettings))
    return metrics
