"""Time and peak memory of each job on large synthetic stores, made by varying the posts of a real one.

python benchmarks/scale.py STORE MODEL --out DIR --posts 200000 2000000 --jobs score top compare
"""

import argparse
import csv
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from measure import measure

import vaeclip
from vaeclip.manifest import StorePart
from vaeclip.storage import file_checksum
from vaeclip.store.columns import EMBEDDINGS, embedding_column, embedding_matrix
from vaeclip.store.parts import read_part, write_part
from vaeclip.store.reader import Store

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from world import make_corpus, make_encoder

JOBS = ("score", "top", "compare", "train", "train-all", "audit", "evaluate", "embed", "library")
PART = 800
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
real = Store(given.store)
pool = pa.concat_tables(real.scan(["status", "text", "label", *EMBEDDINGS]))
pool = pool.filter(np.array(pool["status"].to_pylist()) == "ok")
vectors = {name: torch.from_numpy(embedding_matrix(pool[name], real.width, np.float32)) for name in EMBEDDINGS}
texts, labels = pool["text"].to_pylist(), pool["label"].to_pylist()
words = [word for text in texts for word in text.split()]
noise = torch.randn(2**14, real.width, generator=torch.Generator().manual_seed(0)) * 0.35 / real.width**0.5


def synthetic_part(start: int, n: int) -> pa.Table:
    """Every text is distinct, has a real post's length, and is made of real words. Every image is distinct too."""
    rng = np.random.default_rng(start)
    like, ids = rng.integers(len(pool), size=n), [f"p{row}" for row in range(start, start + n)]
    drawn = rng.integers(len(words), size=(n, 40)).tolist()
    written = [" ".join(words[at] for at in some)[: len(texts[post])] for post, some in zip(like, drawn)]
    hashes = [hashlib.md5(name.encode()).hexdigest() for name in ids]
    columns = {"id": ids, "key": [f"synthetic:{name[1:]}" for name in ids], "text": written}
    columns |= {
        "status": ["ok"] * n,
        "text_hash": hashes,
        "image_hashes": [[each] for each in hashes],
        "image_phashes": rng.integers(2**63, size=(n, 1)).tolist(),
    }
    columns |= dict.fromkeys(("label", "split", "group"), pa.nulls(n, pa.string())) | dict.fromkeys(
        ("images", "missing_images"), pa.array([[]] * n, pa.list_(pa.string()))
    )
    for name, known in vectors.items():
        varied = known[like] + noise[rng.integers(len(noise), size=(2, n))].sum(0)
        columns[name] = embedding_column(list(torch.nn.functional.normalize(varied).half().numpy()), real.width)
    return pa.table(columns, metadata={"precision": "int8"})


def synthetic_store(n: int) -> Path:
    """It has no labels: `labels_table` gives them. The stores share their parts through hard links."""
    folder, parts = given.out / f"store-{n}", []
    if (folder / "_manifest.json").exists():
        return folder
    folder.mkdir(parents=True)
    for start in range(0, n, PART):
        rows = min(PART, n - start)
        shared = given.out / f"parts/part-{start:010}-{rows}.parquet"
        if not shared.exists():
            write_part(str(shared), synthetic_part(start, rows))
        os.link(shared, folder / shared.name)
        parts.append(StorePart(name=shared.name, rows=rows, status={"ok": rows}, labelled=0))
    shutil.copy(f"{real.url}/_cues.json", folder)
    files = {name: file_checksum(str(folder / name)) for name in ("_cues.json", *(part.name for part in parts))}
    real.manifest.model_copy(update={"parts": parts, "files": files, "carried": []}).save(str(folder))
    vaeclip.add_columns(folder, workers=0)
    return folder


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
    return [folder / f"{n}.csv", "--encoder", make_encoder(given.out / "encoder")]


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
