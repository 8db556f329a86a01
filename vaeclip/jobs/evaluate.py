"""`vaeclip evaluate`: store and model -> metrics.json and report.html."""

from typing import Any

from vaeclip import storage
from vaeclip.corpus.label_tables import label_files
from vaeclip.corpus.labels import describe_classes
from vaeclip.errors import VaeclipError
from vaeclip.evaluation.metrics import describe_gap
from vaeclip.jobs.settings import EvaluateSettings
from vaeclip.runtime import console
from vaeclip.runtime.registry import open_model
from vaeclip.runtime.tracking import tracked
from vaeclip.store.labelled import find_labelled
from vaeclip.store.reader import Store
from vaeclip.store.writer import writing


def evaluate(
    store: storage.PathLike, model: storage.PathLike, out: storage.PathLike, **settings: Any
) -> dict[str, Any]:
    """Measure `model` on the posts of `store` that it was not trained on. Returns what metrics.json holds."""
    chosen, opened, out = EvaluateSettings.of(settings), Store(store), storage.absolute(out)
    ours = open_model(model, chosen)
    rival = open_model(chosen.against, chosen) if chosen.against else None
    slice_by = opened.column(chosen.slice_by) if chosen.slice_by else None
    models = [ours, rival] if rival else [ours]
    for each in models:
        opened.check_encoder(each.output)
    if rival and rival.card.classes != ours.card.classes:
        raise VaeclipError(f"The models have different classes: {ours.card.classes} and {rival.card.classes}.")
    labelled = None if ours.card.is_matcher_only else find_labelled(opened, chosen)

    job = {
        "store": opened.digest,
        "model": ours.id,
        "labels": chosen.labels and storage.absolute(chosen.labels),
        "against": rival and rival.id,
    }
    # `run` keeps its report beside its store and its model, which have manifests of their own.
    inputs = {opened.url, *(each.url for each in models)} - {f"{out}/store", f"{out}/model"}
    with writing(out, "evaluation", job, chosen.overwrite, [*inputs, *label_files(chosen)]) as writer:
        from vaeclip.evaluation.detection import evaluate_classifier
        from vaeclip.evaluation.retrieval import evaluate_matcher

        if labelled:
            metrics, report = evaluate_classifier(opened, labelled, ours, rival, slice_by)
        else:
            metrics, report = evaluate_matcher(opened, ours, rival)
        storage.write(f"{writer.draft}/report.html", report)
        storage.write_json(f"{writer.draft}/metrics.json", metrics)
        writer.publish()
        with tracked("evaluate") as run:
            run.log_settings({"store": opened.url, "model": model} | chosen.model_dump())
            run.log_metrics(metrics)
            for name in ("metrics.json", "report.html"):
                run.log_file(f"{out}/{name}")

    is_whole_job = run.name == "evaluate"  # as a step of another job, the classes and statuses have been shown
    if labelled:
        for note in labelled.notes:
            console.say(note)
        _show_detection(metrics)
        if is_whole_job:
            console.say(describe_classes(ours.card.classes))
    else:
        _show_retrieval(metrics)
    if is_whole_job:
        console.show_counts("Status", opened.status_counts())
    left_out = metrics["left_out"]
    console.say(
        f"{metrics['leakage']['any']:.0%} of these posts have a near-copy in train. Left out: "
        f"{left_out['trained_on']:,} used in training, {left_out['nothing_usable']:,} with nothing usable.\n"
        f"Report: {out}/report.html"
    )
    return metrics


def _show_detection(metrics: dict[str, Any]) -> None:
    def cell(figures: dict[str, Any], name: str) -> str | None:
        interval = figures["intervals"][name]
        bounds = f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
        return None if figures[name] is None else f"{figures[name]:.3f}{bounds}"

    rows = {"model": metrics}
    if len(modalities := metrics["slices"]["modality"]) > 1:
        rows |= {f"  {name}": figures for name, figures in modalities.items()}
    if len(by_copy := metrics["slices"]["near_copy_in_train"]) > 1:
        rows |= {"  with a copy in train": by_copy["yes"], "  with no copy in train": by_copy["no"]}
    rows |= {f"baseline: {name}": figures for name, figures in metrics["baselines"].items()}
    if against := metrics.get("against"):
        rows |= {"other model": against["other"], "model - other": against["difference"] | {"n": metrics["n"]}}
    console.show_table(
        ("", "posts", "accuracy (95%)", "AUC (95%)"),
        [(name, f"{row['n']:,}", cell(row, "accuracy"), cell(row, "auc")) for name, row in rows.items()],
    )
    if gaps := metrics["threshold_gaps"]:
        console.say(describe_gap(gaps[0]))


def _show_retrieval(metrics: dict[str, Any]) -> None:
    def cells(figures: dict[str, Any]) -> list[str]:
        return [" / ".join(f"{value:.1f}" for value in recalls.values()) for recalls in figures["retrieval"].values()]

    rows = {"model": metrics} | metrics["baselines"] | metrics.get("against", {})
    header = ("R@1 / R@5 / R@10", "image to text", "text to image")
    console.show_table(header, [(name, *cells(figures)) for name, figures in rows.items()])
