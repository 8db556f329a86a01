"""The matching paper's experiments on any store of image-text pairs, and the audit's accuracy on it.

python pipelines/matching_tables.py STORE --out DIR
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from variants import read_store, show, shuffled_sources, with_captions_from, with_column, write_variant

import vaeclip
from vaeclip.copies.neighbours import nearest_vectors
from vaeclip.store.columns import embedding_matrix

# Plain InfoNCE has the same learning rate and steps as the others, so it keeps its last epoch. So does the ablation.
PLAIN = {"pair_weights": "none", "patience": 0}
PUBLISHED = {"preset": "robust-matching", "patience": 0}
METHODS = {"default": {}, "plain InfoNCE": PLAIN, "published method": PUBLISHED}
ABLATIONS = {
    "neither (plain InfoNCE)": PLAIN,
    "twin only": PUBLISHED | {"key_library": False},
    "library only": PUBLISHED | {"pair_weights": "none"},
    "twin and library (published method)": PUBLISHED,
    "default": {},
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("store", type=Path)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--noise", type=int, nargs="+", default=[0, 20, 40, 60], help="percent of captions to shuffle")
parser.add_argument("--workers", type=int, default=0)
given = parser.parse_args()
seeds, posts = range(given.seeds), read_store(given.store)
quietly = contextlib.redirect_stdout(sys.stderr)

if posts["split"].null_count or len(posts["split"].unique()) < 3:
    # Shuffled captions would tie all groups together, so the split is drawn once, on the clean pairs.
    with quietly:
        vaeclip.train(given.store, given.out / "clean", matcher_epochs=1, workers=given.workers)
    drawn = pd.read_parquet(given.out / "clean/posts.parquet").set_index("key")["side"]
    posts = with_column(
        posts, "split", pa.array(drawn.reindex(posts["key"].to_pylist()), pa.string(), from_pandas=True)
    )
splits = np.array(posts["split"].to_pylist())


def evaluated(noise: int, seed: int, settings: dict) -> dict:
    folder = given.out / "-".join(map(str, [noise, seed, *settings.values()]))
    if not (folder / "metrics.json").exists():
        noisy, _ = with_captions_from(posts, shuffled_sources(splits, ["train", "val"], noise / 100, seed))
        store = write_variant(given.store, noisy, given.out / f"store-{noise}-{seed}")
        with quietly:
            vaeclip.train(store, folder / "model", seed=seed, workers=given.workers, **settings)
            vaeclip.evaluate(store, folder / "model", folder)
    return json.loads((folder / "metrics.json").read_text())


def recall(results: list[dict], k: int = 1) -> str:
    means = (
        np.mean([result["retrieval"][way][f"r{k}"] for result in results]) for way in ("image_to_text", "text_to_image")
    )
    return " / ".join(f"{mean:.2f}" for mean in means)


def audited(name: str, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's mismatch probability, and whether it is mismatched."""
    noisy, mismatched = with_captions_from(posts, sources)
    with quietly:
        vaeclip.audit(write_variant(given.store, noisy, given.out / f"all-{name}"), given.out / f"audit-{name}")
    pairs = pd.read_parquet(given.out / f"audit-{name}/pairs").set_index("key")
    return pairs["mismatch_probability"][posts["key"].to_pylist()].to_numpy(), mismatched


def neighbour_sources(share: float, seed: int) -> np.ndarray:
    """A share of the pairs take the most similar caption that belongs to another image."""
    texts = embedding_matrix(posts["text_embedding"], len(posts["text_embedding"].drop_null()[0]))
    images = np.array([" ".join(hashes) for hashes in posts["image_hashes"].to_pylist()])
    near = nearest_vectors(texts, texts, 16)
    other = near[np.arange(len(near)), (images[near] != images[:, None]).argmax(1)]
    return np.where(np.random.default_rng(seed).random(len(near)) < share, other, np.arange(len(near)))


def detection(runs: list[tuple[np.ndarray, np.ndarray]]) -> list[str]:
    flagged, mismatched = np.concatenate([p >= 0.5 for p, _ in runs]), np.concatenate([m for _, m in runs])
    hits = (
        [f"{mismatched[flagged].mean():.3f}", f"{flagged[mismatched].mean():.3f}"] if mismatched.any() else ["-", "-"]
    )
    return [*hits, f"{flagged.mean():.1%}"]


untrained = recall([evaluated(given.noise[0], 0, {})["baselines"]["untrained encoder"]])
rows = [
    [f"{noise}%", untrained, *(recall([evaluated(noise, seed, each) for seed in seeds]) for each in METHODS.values())]
    for noise in given.noise
]
show("Test R@1, image to text / text to image", ["Shuffled", "untrained", *METHODS], rows)

worst = max(given.noise)
rows = [
    [name, *(recall([evaluated(worst, seed, each) for seed in seeds], k) for k in (1, 5, 10))]
    for name, each in ABLATIONS.items()
]
show(f"Twin and library at {worst}% shuffled", ["", "R@1", "R@5", "R@10"], rows)

everywhere = list(set(splits))
audits = {
    f"{noise}% shuffled": [
        audited(f"{noise}-{seed}", shuffled_sources(splits, everywhere, noise / 100, seed)) for seed in seeds
    ]
    for noise in given.noise
}
audits["20% swapped with the nearest caption"] = [
    audited(f"near-{seed}", neighbour_sources(0.2, seed)) for seed in seeds
]
show(
    "Audit at probability .5",
    ["", "precision", "recall", "flagged"],
    [[name, *detection(runs)] for name, runs in audits.items()],
)

probability, mismatched = map(np.concatenate, zip(*audits[f"{worst}% shuffled"]))
cleans = {threshold: 1 - probability >= threshold for threshold in (0.1, 0.3, 0.5, 0.7, 0.9, 0.99)}
rows = [
    [threshold, f"{1 - mismatched[clean].mean():.4f}", f"{clean[~mismatched].mean():.3f}"]
    for threshold, clean in cleans.items()
]
show(f"The clean set at {worst}% shuffled", ["Threshold", "purity", "share of true pairs kept"], rows)
