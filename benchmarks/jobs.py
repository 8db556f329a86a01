"""Each job as a whole command, on 100 posts and on a real store; `Detector.predict`; and `train` beside the paper's.

python benchmarks/jobs.py PAIRS.csv STORE --out DIR
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import pandas as pd
from measure import Measured, measure

import vaeclip

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("pairs", help="1,100 or more distinct pairs with absolute image paths, as embed.py writes")
parser.add_argument("store", type=lambda path: Path(path).resolve(), help="with labels and a test split")
parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True, help="a new folder")
given = parser.parse_args()
given.out.mkdir(parents=True)
pairs = pd.read_csv(given.pairs)
images = os.path.commonpath(list(pairs["image"]))
pairs[:100].assign(label=["real", "fake"] * 50).to_csv(given.out / "100.csv", index=False)


def timed(*words: object) -> Measured:
    return measure(sys.executable, "-m", "vaeclip", *words, cwd=given.out)


def accuracy(model: str) -> str:
    timed("evaluate", given.store, "--model", model, "--out", f"{model}-test")
    metrics = json.loads((given.out / f"{model}-test/metrics.json").read_text())
    return f"accuracy {metrics['accuracy']:.3f}, AUC {metrics['auc']:.3f}"


os.environ["VAECLIP_TEXT_ENCODER"] = "none"  # text_encoder.py times it
vaeclip.embed(given.out / "100.csv", given.out / "warm", image_root=images)  # compiles the encoder, which happens once
print(f"| | 100 posts | {given.store.name} |\n| --- | --- | --- |")
print(f"| embed | {timed('embed', '100.csv', '--out', 'small', '--image-root', images)} | |")
found = {}
for job in ("train", "tune", "audit", "evaluate", "score"):
    for size, store in (("small", "small"), ("large", given.store)):
        model = ["--model", f"train-{size}"] * (job in ("evaluate", "score"))
        found[job, size] = timed(job, store, "--out", f"{job}-{size}", *model)
    print(f"| {job} | {found[job, 'small']} | {found[job, 'large']} |", flush=True)
from_corpus = timed("score", "100.csv", "--model", "train-small", "--out", "scores", "--image-root", images)
print(f"| score, from the corpus | {from_corpus} | |\n")

detector = vaeclip.Detector.load(given.out / "train-small")
for name, some in (("first call", pairs[:1]), ("1", pairs[1:2]), ("100", pairs[2:102]), ("1,000", pairs[102:1102])):
    started = time.perf_counter()
    detector.predict(some["text"], some["image"])
    print(f"Detector.predict, {name}: {time.perf_counter() - started:.2f} s")

one, five = (
    timed("train", given.store, "--preset=vae-clip", f"--epochs={n}", f"--style-epochs={n}", "--out", f"paper-{n}")
    for n in (1, 5)
)
hundred, ours = one.seconds + 99 * (five.seconds - one.seconds) / 4, found["train", "large"].seconds
print(f"\ntrain: {ours:.0f} s, {accuracy('train-large')}")
print(f"--preset vae-clip: {five.seconds:.0f} s for five epochs, {accuracy('paper-5')}")
print(f"100 epochs would take {hundred:.0f} s: {hundred / ours:.0f}x")
