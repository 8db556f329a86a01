"""Time and peak memory of `match` and `search` on large synthetic stores, and what the approximate index loses.

python benchmarks/match_scale.py STORE --out DIR

One post in ten is an edited copy of a known item. There are no image files, so no photo is confirmed.
"""

import argparse
import contextlib
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from measure import measure
from synthetic import PART, Variations

import vaeclip
from vaeclip.copies import vectors
from vaeclip.store.reader import Store

COPIES_A_PART = PART // 10

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("store", help="with image-text posts, embedded by the default encoder")
parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
parser.add_argument("--posts", type=int, nargs="+", default=[100_000, 1_000_000])
parser.add_argument("--known", type=int, default=100_000)
given = parser.parse_args()
variations, quietly = Variations(given.store), contextlib.redirect_stdout(sys.stderr)


def archive_part(start: int, rows: int) -> pa.Table:
    rng = np.random.default_rng(start)
    originals = known.read(rng.choice(known.parts), ["text", "image_embedding", "text_embedding"])
    originals = originals.take(rng.integers(len(originals), size=min(rows, COPIES_A_PART)))
    return variations.with_copies(variations.part(given.known + start, rows), originals, rng)


def store(name: str, n: int, part) -> Path:
    with quietly:
        return variations.add_sentences(variations.store(given.out / f"{name}-{n}", n, given.out / name, part))


def best_matches(posts: Path, name: str) -> pd.Series:
    with quietly:
        shutil.rmtree(out := given.out / name, ignore_errors=True)
        vaeclip.match(posts, known.url, out, workers=0)
    best = pd.read_parquet(out).query("rank == 1").set_index("id")["known_id"]
    return best.reindex(pd.read_parquet(posts, columns=["id"])["id"]).fillna("")


known = Store(store("known", given.known, variations.part))
sample = store("posts", 3 * PART, archive_part)
approximate = best_matches(sample, "approximate")
vectors.EXACT_UP_TO = given.known
is_kept = (approximate == best_matches(sample, "exact")).to_numpy()
is_copy = np.arange(len(is_kept)) % PART < COPIES_A_PART
print(
    f"Exact search's best match is kept for {is_kept.mean():.1%} of posts, and {is_kept[is_copy].mean():.1%} of copies."
)

for n in given.posts:
    posts, command = store("posts", n, archive_part), [sys.executable, "-m", "vaeclip"]
    shutil.rmtree(out := given.out / f"matches-{n}", ignore_errors=True)
    jobs = {
        "match": ["match", posts, "--known", known.url, "--out", out],
        "search --id": ["search", posts, "--id", f"p{given.known + n // 2}"],
        "search --text": ["search", posts, "--text", "A shark swims down a flooded street"],
    }
    for name, arguments in jobs.items():
        print(f"{name}, {n:,} posts: {measure(*command, *arguments, cwd=given.out)}", flush=True)
