"""The detection paper's tables on any labelled stores: the default, the published preset and its ablations.

python pipelines/detection_tables.py STORE... --out DIR

A store with its own split is run under that and under the paper's random 7:1:2. Any other is run on five folds of
its duplicate groups. Finished runs are reused.
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from variants import read_store, show, with_column, write_variant

import vaeclip
from vaeclip.copies.splits import assign_groups

NO_STYLE, NO_SIMILARITY = {"style": "none"}, {"similarity_weight": 0}
ABLATIONS = {
    "V: image": NO_STYLE | NO_SIMILARITY | {"modalities": "image"},
    "T: text": NO_STYLE | NO_SIMILARITY | {"modalities": "text"},
    "F: both": NO_STYLE | NO_SIMILARITY,
    "R: F + style": NO_SIMILARITY,
    "S: F + similarity": NO_STYLE,
    "full (the preset)": {},
    "full, without attention": {"fusion": "mean"},
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("stores", type=Path, nargs="+")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seeds", type=int, default=3, help="for the default; the ablations run once")
parser.add_argument("--epochs", type=int, default=100, help="of the preset's stage two; 0 skips the ablations")
parser.add_argument("--style-epochs", type=int, default=100, help="of the preset's style VAE")
parser.add_argument("--workers", type=int, default=0)
given = parser.parse_args()
seeds, quietly = range(given.seeds), contextlib.redirect_stdout(sys.stderr)


def evaluated(store: Path, name: str, **settings: object) -> dict:
    folder = given.out / store.name / "".join(filter(str.isalnum, name))
    if not (folder / "metrics.json").exists():
        with quietly:
            vaeclip.train(store, folder / "model", workers=given.workers, remember=False, **settings)
            vaeclip.evaluate(store, folder / "model", folder)
    return json.loads((folder / "metrics.json").read_text()) | {"folder": folder}


def folds_of(store: Path, seed: int) -> list[Path]:
    with quietly:
        vaeclip.audit(store, audit := given.out / store.name / "audit")
    posts = read_store(store)
    groups = pd.read_parquet(audit / "pairs").set_index("key")["duplicate_group"][posts["key"].to_pylist()].to_numpy()
    folds = assign_groups(groups, pd.factorize(posts["label"].to_pandas(), use_na_sentinel=False)[0], np.ones(5), seed)
    splits = (pa.array(np.where(folds == fold, "test", "train")) for fold in range(5))
    return [
        write_variant(store, with_column(posts, "split", split), given.out / f"{store.name}-{seed}-{fold}")
        for fold, split in enumerate(splits)
    ]


def mean(results: list[dict], name: str, interval: bool = False) -> str:
    """With `interval`, the mean of the runs' own 95% intervals follows."""
    text = f"{np.mean([result[name] for result in results]):.3f}"
    bounds = [result["intervals"][name] for result in results if interval and result["intervals"][name]]
    return text + (" ({:.3f} to {:.3f})".format(*np.mean(bounds, axis=0)) if bounds else "")


def figures(results: list[dict]) -> list[str]:
    cells = [f"{results[0]['n']:,}", mean(results, "accuracy", True), mean(results, "auc", True)]
    for measure in ("accuracy", "auc"):
        means = [(mean([r["baselines"][name] for r in results], measure), name) for name in results[0]["baselines"]]
        cells.append("{} ({})".format(*max(means)))
    return cells


def default_rows(title: str, results: list[dict]) -> list[list[object]]:
    leak = np.mean([result["leakage"]["any"] for result in results])
    rows = [[title, *figures(results), mean(results, "calibration_error"), f"{leak:.0%}"]]
    paired = [result["slices"]["modality"].get("image and text") for result in results]
    if all(paired) and 0.2 < paired[0]["n"] / results[0]["n"] < 0.8:
        rows.append([f"{title}, posts with an image", *figures(paired), "", ""])
    return rows


def at_low_prevalence(store: Path, result: dict) -> float:
    """The mean suspicion under --prevalence .02, on the test posts reweighted to that prevalence."""
    with quietly:
        vaeclip.score(
            store, result["folder"] / "model", result["folder"] / "rare", prevalence=0.02, workers=given.workers
        )
    scores = pd.read_parquet(result["folder"] / "rare").merge(read_store(store).select(["key", "label"]).to_pandas())
    real, test = next(iter(result["classes"])), scores[scores["split"] == "test"]
    suspicion = (1 - test[f"p_{real}"]).groupby(test["label"] == real).mean()
    return 0.98 * suspicion[True] + 0.02 * suspicion[False]


defaults, rare, ablations = [], [], {}
for store in given.stores:
    if not read_store(store)["split"].drop_null():
        results = [evaluated(fold, "default", seed=seed) for seed in seeds for fold in folds_of(store, seed)]
        defaults += default_rows(f"{store.name}, five folds", results)
        continue
    for protocol, split in (("official", "auto"), ("random", "random"), ("grouped", "grouped")):
        results = [evaluated(store, f"{protocol} default {seed}", split=split, seed=seed) for seed in seeds]
        defaults += default_rows(f"{store.name}, {protocol}", results)
        if protocol == "grouped":
            rare.append([store.name, f"{np.mean([at_low_prevalence(store, result) for result in results]):.4f}"])
        elif given.epochs:
            preset = {"preset": "vae-clip", "split": split, "epochs": given.epochs, "style_epochs": given.style_epochs}
            column = {
                name: [evaluated(store, f"{protocol} {name}", **preset | each)] for name, each in ABLATIONS.items()
            }
            ablations[f"{store.name}, {protocol}"] = column | {"default": results}

show(
    "The default",
    ["", "posts", "accuracy", "AUC", "best baseline accuracy", "best baseline AUC", "ECE", "near-copy in train"],
    defaults,
)
show("Mean suspicion at 2% prevalence, grouped split", ["", "mean"], rare)
if ablations:
    rows = [
        [name, *(f"{mean(column[name], 'accuracy')} / {mean(column[name], 'auc')}" for column in ablations.values())]
        for name in [*ABLATIONS, "default"]
    ]
    show("Ablations: accuracy / AUC", ["", *ablations], rows)
