"""Time and peak memory of each job on large synthetic stores, made by varying the posts of a real one.

python benchmarks/scale.py STORE MODEL --out DIR --posts 200000 2000000 --jobs score top compare
"""

import argparse
import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from measure import measure
from synthetic import Variations

from vaeclip.store.parts import read_part, write_part

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from world import make_corpus, make_encoder

JOBS = ("score", "top", "compare", "train", "train-all", "audit", "evaluate", "embed", "library")
LIBRARY = """
import sys, numpy as np
from vaeclip.training.key_library import key_pairs
from vaeclip.store.columns import EMBEDDINGS
from vaeclip.store.columns import embedding_matrix
from vaeclip.store.reader import Store
store = Store(sys.argv[1])
ids = np.arange(store.rows)
for name in EMBEDDINGS:
    vectors = np.concatenate([embedding_matrix(part[name], store.width) for part in store.scan([name])])
    key_pairs(vectors, ids, ids, ids >= 0, np.ones(len(ids)))
"""

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("store", help="with labelled image-text posts")
parser.add_argument("model", help="trained on that store")
parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
parser.add_argument("--posts", type=int, nargs="+", default=[200_000, 2_000_000])
parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
given = parser.parse_args()
given.out.mkdir(parents=True, exist_ok=True)
variations = Variations(given.store)
labels = variations.labels


def synthetic_store(n: int) -> Path:
    return variations.store(given.out / f"store-{n}", n, given.out / "parts", variations.part)


def labels_table(n: int, count: int) -> Path:
    """`count` labels, spread evenly over the store."""
    path = given.out / f"labels-{n}-{count}.csv"
    rows = np.linspace(0, n - 1, min(n, count)).astype(int)
    path.write_text(
        "id,label\n" + "".join(f"p{row},{labels[number * 7919 % len(labels)]}\n" for number, row in enumerate(rows))
    )
    return path


def toy_corpus(n: int) -> list:
    """For the tiny encoder: distinct texts, and one of 200 images."""
    folder = make_corpus(given.out / "toy", 200).parent
    with (folder / f"{n}.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["text", "image"], *([f"red over blue {row}", f"images/{row % 200}.png"] for row in range(n))]
        )
    return [folder / f"{n}.csv", "--encoder", make_encoder(given.out / "encoder"), "--text-encoder=none"]


def earlier_scores(n: int) -> Path:
    """The store's scores, with one verdict in fifty changed."""
    folder = shutil.copytree(given.out / f"score-{n}", given.out / f"score-{n}-old", dirs_exist_ok=True)
    manifest = json.loads((folder / "_manifest.json").read_text())
    for path in folder.glob("part-*"):
        part = read_part(str(path))
        changed = pc.if_else(np.arange(len(part)) % 50 == 0, "other", part["prediction"])
        manifest["files"][path.name] = write_part(
            str(path), part.drop_columns("prediction").append_column("prediction", changed)
        )
    (folder / "_manifest.json").write_text(json.dumps(manifest))
    return folder


def command(job: str, n: int) -> list:
    """`top` and `compare` run on the finished scores of `score`, and so show their own cost."""
    if job == "library":
        return ["-c", LIBRARY, synthetic_store(n)]
    out = given.out / f"{'score' if job in ('top', 'compare') else job}-{n}"
    if job not in ("top", "compare"):
        shutil.rmtree(out, ignore_errors=True)
    if job == "embed":
        return ["-m", "vaeclip", "embed", *toy_corpus(n), "--out", out]
    model = ["--model", Path(given.model).resolve()]
    flags = {
        "score": lambda: model,
        "top": lambda: [*model, "--top=1000"],
        "compare": lambda: [*model, "--compare", earlier_scores(n)],
        "train": lambda: ["--labels", labels_table(n, 2000)],
        "train-all": lambda: ["--labels", labels_table(n, n)],
        "evaluate": lambda: [*model, "--labels", labels_table(n, n)],
        "audit": list,
    }[job]()
    name = "score" if job in ("top", "compare") else job.partition("-")[0]
    return ["-m", "vaeclip", name, synthetic_store(n), "--out", out, *flags]


print("| | " + " | ".join(f"{n:,} posts" for n in given.posts) + " |\n" + "| --- " * (1 + len(given.posts)) + "|")
for job in given.jobs:
    cells = [str(measure(sys.executable, *command(job, n), cwd=given.out)) for n in given.posts]
    print(f"| {job} | {' | '.join(cells)} |", flush=True)
