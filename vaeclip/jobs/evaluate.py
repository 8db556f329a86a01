"""`vaeclip evaluate`: store and model -> metrics.json and report.html."""

from typing import Any

from vaeclip import storage
from vaeclip.corpus.labels import describe_classes
from vaeclip.evaluation.metrics import describe_gap
from vaeclip.jobs.models import open_model, read_card
from vaeclip.jobs.train import label_inputs
from vaeclip.runtime import console
from vaeclip.runtime.tracking import tracked
from vaeclip.settings import EvaluateSettings
from vaeclip.store.labelled import find_labelled
from vaeclip.store.parts import Store, total
from vaeclip.store.writer import writing


def evaluate(
    store: storage.PathLike, model: storage.PathLike, out: storage.PathLike, **settings: Any
) -> dict[str, Any]:
    """Measure `model` on the posts of `store` that it was not trained on. Returns what metrics.json holds."""
    chosen = EvaluateSettings.of(settings)
    opened, out = Store(store), storage.absolute(out)
    ours = open_model(model, chosen.allow_fusion)
    other = open_model(chosen.against, chosen.allow_fusion) if chosen.against else None
    if chosen.slice_by:
        opened.column(chosen.slice_by)
    for each in filter(None, (ours, other)):
        opened.check_encoder(each)
    classes = read_card(ours)["classes"]
    labelled = find_labelled(opened, chosen) if classes else None
    job = {
        "store": opened.fingerprint,
        "model": ours.manifest["id"],
        "labels": chosen.labels and storage.absolute(chosen.labels),
        "against": other and other.manifest["id"],
    }
    # `run` keeps its report beside its store and its model, which have manifests of their own.
    inputs = {opened.url, ours.url, other.url if other else None} - {f"{out}/store", f"{out}/model"}
    with writing(out, "evaluation", job, chosen.overwrite, [*inputs, *label_inputs(chosen)]) as writer:
        from vaeclip.evaluation.assessment import assess
        from vaeclip.evaluation.report import report_page

        assessment = assess(opened, labelled, ours, other, chosen)
        metrics = assessment.metrics
        storage.write(f"{writer.draft}/report.html", report_page(assessment))
        storage.write_json(f"{writer.draft}/metrics.json", metrics)
        writer.publish()
        with tracked("evaluate") as run:
            run.log_settings({"store": opened.url, "model": model} | chosen.model_dump())
            run.log_metrics(metrics)
            for name in ("metrics.json", "report.html"):
                run.log_file(f"{out}/{name}")
    for note in labelled.notes if labelled else ():
        console.say(note)
    (_show_retrieval if "retrieval" in metrics else _show_detection)(metrics)
    if gaps := metrics.get("threshold_gaps"):
        console.say(describe_gap(gaps[0]))
    if run.name == "evaluate":  # as a step of another job, these have been said
        if classes:
            console.say(describe_classes(classes))
        console.show_counts("Status", total(opened.manifest["parts"], "status"))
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
        spread = f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
        return None if figures[name] is None else f"{figures[name]:.3f}{spread}"

    rows = {"model": metrics}
    if len(forms := metrics["slices"]["modality"]) > 1:
        rows |= {f"  {name}": figures for name, figures in forms.items()}
    rows |= {f"baseline: {name}": figures for name, figures in metrics["baselines"].items()}
    if against := metrics.get("against"):
        rows |= {"other model": against["other"], "model - other": against["difference"] | {"n": metrics["n"]}}
    console.show_table(
        ("", "posts", "accuracy (95%)", "AUC (95%)"),
        [(name, f"{row['n']:,}", cell(row, "accuracy"), cell(row, "auc")) for name, row in rows.items()],
    )


def _show_retrieval(metrics: dict[str, Any]) -> None:
    rows = {"model": metrics} | metrics["baselines"] | metrics.get("against", {})
    console.show_table(
        ("R@1 / R@5 / R@10", "image to text", "text to image"),
        [
            (name, *(" / ".join(f"{value:.1f}" for value in values.values()) for values in row["retrieval"].values()))
            for name, row in rows.items()
        ],
    )
