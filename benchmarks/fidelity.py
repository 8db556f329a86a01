"""What the fast path changes: cosines to fp32, and then retrieval or verdicts of a model trained on fp32.

python benchmarks/fidelity.py CORPUS --out DIR
"""

import argparse
import contextlib
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import vaeclip
from vaeclip.evaluation.retrieval import pair_recalls
from vaeclip.features.sentences import MEANING, STYLE, kept_sentence_group
from vaeclip.store.reader import Store

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("corpus")
parser.add_argument("--out", type=Path, required=True)
given = parser.parse_args()
quietly, precisions = contextlib.redirect_stdout(sys.stderr), ("fp32", "auto")

with quietly:
    for precision in precisions:
        vaeclip.embed(given.corpus, given.out / precision, precision=precision, allow_missing_images=True, workers=0)
exact, fast = (pd.read_parquet(given.out / precision) for precision in precisions)
for posts, precision in zip((exact, fast), precisions):
    store = Store(given.out / precision)
    if group := kept_sentence_group(store, None):
        posts[list(group.columns)] = store.rows_at(np.arange(store.rows), list(group.columns), [group]).to_pandas()
for column in exact.columns.intersection(["image_embedding", "text_embedding", MEANING, STYLE]):
    if exact[column].isna().all():
        continue
    cosines = (np.stack(exact[column].dropna()).astype(float) * np.stack(fast[column].dropna())).sum(1)
    print(f"{column}: mean cosine {cosines.mean():.4f}, worst {cosines.min():.4f}")

if exact["label"].notna().any():
    with quietly:
        vaeclip.train(given.out / "fp32", given.out / "model", workers=0)
        for precision in precisions:
            vaeclip.score(given.out / precision, given.out / "model", given.out / f"scores-{precision}")
    first, second = (
        pd.read_parquet(given.out / f"scores-{precision}")["prediction"].dropna() for precision in precisions
    )
    print(f"Same verdict on {(first == second).mean():.2%} of {len(first):,} posts")
elif (exact["status"] == "ok").any():
    for precision in precisions:
        test = [("split", "=", "test")] if (exact["split"] == "test").any() else None
        print(precision, pair_recalls(pq.read_table(given.out / precision, filters=test)))
