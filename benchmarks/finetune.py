"""Fine-tune on Flickr8k with 40% of the captions shuffled, with and without the GMM.

python benchmarks/finetune.py FLICKR8K --out DIR
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from measure import measure

import vaeclip
from vaeclip.evaluation.retrieval import pair_recalls
from vaeclip.settings import DEFAULT_ENCODER

METHODS = {"default": [], "plain": ["--pair-weights=none"]}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("flickr", type=lambda path: Path(path).resolve())
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--steps", nargs="+", choices=[*METHODS, "test"], default=[*METHODS, "test"])
given = parser.parse_args()
given.out.mkdir(parents=True, exist_ok=True)

pairs = pd.read_csv(given.flickr / "captions.csv")
pairs["image"] = [given.flickr / name for name in pairs["image"]]
train = pairs.query("split == 'train'").drop_duplicates("image")
shuffled = train.sample(frac=0.4, random_state=0).index
train.loc[shuffled, "caption"] = np.roll(train["caption"][shuffled], 1)
pd.concat([train, pairs.query("split == 'val'")]).to_csv(given.out / "noisy.csv", index=False)
pairs.query("split == 'test'").to_csv(given.out / "test.csv", index=False)

for name in filter(METHODS.__contains__, given.steps):
    whole = measure(
        sys.executable,
        "-m",
        "vaeclip",
        "finetune",
        given.out / "noisy.csv",
        "--out",
        given.out / name,
        "--image-root",
        given.flickr,
        *METHODS[name],
    )
    history = json.loads((given.out / name / "_manifest.json").read_text())["history"]
    epochs = (f"{r['image_to_text_r1']:.1f} / {r['text_to_image_r1']:.1f}" + " (saved)" * r["kept"] for r in history)
    print(f"{name} ({whole}), validation R@1 by epoch from 0: {', '.join(epochs)}", flush=True)

for name, encoder in (
    {"default": given.out / "default", "untouched": DEFAULT_ENCODER}.items() if "test" in given.steps else ()
):
    store = vaeclip.embed(given.out / "test.csv", given.out / f"test-{name}", encoder=encoder, image_root=given.flickr)
    print(f"Test recall, {name}: {pair_recalls(pq.read_table(store.url))}", flush=True)
