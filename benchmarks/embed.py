"""vaeclip and its peers in turn, on the same distinct real pairs. None of them runs a text encoder.

python benchmarks/embed.py CORPORA --out DIR [--mediaeval]
"""

import argparse
import csv
import hashlib
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from measure import measure

import vaeclip
from vaeclip.features.backbone import Backbone
from vaeclip.features.checkpoint import find_checkpoint
from vaeclip.settings import DEFAULT_ENCODER

HERE, CORES = Path(__file__).resolve().parent, len(os.sched_getaffinity(0))
os.environ |= vaeclip.NO_TELEMETRY | {"DAFT_ANALYTICS_ENABLED": "0", "SCARF_NO_ANALYTICS": "true"}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument(
    "corpora", type=lambda path: Path(path).resolve(), help="holds mediaeval/, verite/, weibo/ and flickr8k/"
)
parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
parser.add_argument("--mediaeval", action="store_true", help="also time the whole of MediaEval, where posts repeat")
given = parser.parse_args()
given.out.mkdir(parents=True, exist_ok=True)


def distinct_pairs() -> list[dict]:
    """Every full-size photo, then Flickr8k's, with short texts, so that each pair is one image and one window."""
    paths = sorted(given.corpora.rglob("*.jpg"), key=lambda path: ("flickr8k" in path.parts, path))
    images = list({hashlib.sha256(path.read_bytes()).digest(): path for path in paths}.values())[:2304]
    texts = list(dict.fromkeys(pd.read_csv(given.corpora / "flickr8k/captions.csv")["caption"].str.lower()))
    for items in (images, texts):
        random.Random(0).shuffle(items)
    return [{"id": f"p{n:05}", "text": text, "image": image} for n, (text, image) in enumerate(zip(texts, images))]


def daft_python() -> Path:
    folder = given.out / "daft-environment"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = ["daft", "torch", "transformers", "pillow"]
        subprocess.run(
            [folder / "bin/pip", "install", "-q", "-c", HERE.parent / "constraints.txt", *packages], check=True
        )
    return folder / "bin/python"


def timed(name: str, n: int, command: list) -> dict:
    """Steady state runs from the end of the first round of parts to the last. The rest of the time is start-up."""
    corpus, out = given.out / f"{n}.csv", given.out / "".join(filter(str.isalnum, name))
    with corpus.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["id", "text", "image"])
        writer.writeheader()
        writer.writerows(pairs[:n])
    shutil.rmtree(out, ignore_errors=True)
    with (given.out / "log.txt").open("a") as log:
        whole = measure(
            *({"CORPUS": corpus, "OUT": out}.get(word, word) for word in command), stderr=log, cwd=given.out
        )
    parts = sorted((path.stat().st_mtime, pq.read_metadata(path).num_rows) for path in out.glob("part-*"))
    first = 1 if name == "vaeclip" else command[-1]
    rate = sum(rows for _, rows in parts[first:]) / (parts[-1][0] - parts[first - 1][0])
    print(f"{name}: {rate:.1f} pairs/s", file=sys.stderr, flush=True)
    return {
        "name": name,
        "rate": rate,
        "start": whole.seconds - n / rate,
        "gb": whole.peak_gb,
        "vectors": pd.read_parquet(out).set_index("id"),
    }


def peer(name: str, kind: str, n: int, batch: int, actors: int, python: object = sys.executable) -> dict:
    return timed(
        f"{name} (batch {batch}, {actors} x {CORES // actors} threads)",
        n,
        [python, HERE / "peers.py", kind, "CORPUS", "OUT", batch, actors],
    )


def fidelity(result: dict, column: str) -> str:
    ours, exact = (np.stack(each["vectors"][column][stock["vectors"].index]).astype(float) for each in (result, stock))
    cosines = (ours * exact).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(exact, axis=1)
    return f"{cosines.mean():.4f} / {cosines.min():.4f}"


pairs, daft = distinct_pairs(), daft_python()
Backbone(find_checkpoint(DEFAULT_ENCODER), threads=min(CORES, 4))  # downloads and compiles, which happens once
stock = peer("Ray Data + transformers fp32", "float32", 160, 32, 1)
tuned = [peer("Ray Data + transformers bf16", "bfloat16", 192, *shape) for shape in ((4, CORES), (16, CORES), (16, 1))]
results = [
    stock,
    max(tuned, key=lambda result: result["rate"]),
    peer("Daft + transformers bf16", "daft", 192, 4, CORES, daft),
    peer("OpenVINO bf16, no Ray", "openvino", 320, 4, CORES),
    ours := timed(
        "vaeclip",
        len(pairs),
        [
            sys.executable,
            "-m",
            "vaeclip",
            "embed",
            "CORPUS",
            "--out",
            "OUT",
            f"--image-root={given.corpora}",
            "--text-encoder=none",
        ],
    ),
]
print(
    "| | pairs/s | vaeclip is | start-up, s | peak GB | image cosine, mean / worst | text cosine |\n"
    + "| --- " * 7
    + "|"
)
for each in results:
    cells = f"{each['rate']:.1f} | {ours['rate'] / each['rate']:.2f}x | {each['start']:.0f} | {each['gb']:.1f}"
    print(f"| {each['name']} | {cells} | {fidelity(each, 'image_embedding')} | {fidelity(each, 'text_embedding')} |")

if given.mediaeval:
    shutil.rmtree(store := given.out / "mediaeval", ignore_errors=True)
    whole = measure(
        sys.executable,
        "-m",
        "vaeclip",
        "embed",
        given.corpora / "mediaeval",
        "--out",
        store,
        "--text-encoder=none",
        cwd=given.out,
    )
    at_least = (pd.read_parquet(store, columns=["status"])["status"] == "ok").sum() / stock["rate"]
    print(
        f"\nMediaEval: {whole}. The stock recipe needs {at_least:.0f} s for the pairs alone: "
        f"{at_least / whole.seconds:.0f}x."
    )
