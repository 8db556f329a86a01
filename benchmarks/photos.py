"""How many edited copies of known photos `match` confirms, beside PDQ. It needs `pip install pdqhash`.

python benchmarks/photos.py FOLDER_OF_PHOTOS... --out DIR
"""

import argparse
import contextlib
import io
import random
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pdqhash
from PIL import Image

import vaeclip

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from edits import EDITS, LOOK_ALIKES, jpeg

TUNED_ON = 35  # the thresholds were chosen on this many of the first photos of Fakeddit and of PHEME
PDQ_BITS = 31  # the distance that its authors advise

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folders", type=Path, nargs="+")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--known", type=int, default=500)
parser.add_argument("--others", type=int, default=1000, help="photos that are not among the known ones")
parser.add_argument("--each", type=int, default=40, help="pictures for each edit and each kind of look-alike")
parser.add_argument("--skip", type=int, default=0, help="photos to leave out after the shuffle; a run takes 1,900")
given = parser.parse_args()
rng = random.Random(1)
source_of = {
    path.read_bytes(): folder.name for folder in given.folders for path in sorted(folder.rglob("*.jpg"))[TUNED_ON:]
}
photos = list(source_of)
rng.shuffle(photos)
photos = photos[: len(photos) - given.skip]
known, posts = [], []


def add(rows: list[dict], content: bytes, **facts: object) -> Path:
    path = given.out / f"{'known' if rows is known else 'posts'}/{len(rows)}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)
    rows.append({"id": path.stem, "image": path.name} | facts)
    return path


def pdq_bits(folder: str, rows: list[dict]) -> np.ndarray:
    pictures = (np.asarray(Image.open(given.out / folder / row["image"]).convert("RGB")) for row in rows)
    return np.packbits([pdqhash.compute(picture)[0] for picture in pictures], axis=1)


paths = [add(known, photos.pop()) for _ in range(given.known)]
for name, edit in EDITS.items():
    for path in rng.sample(paths, given.each):
        add(posts, jpeg(edit(Image.open(path).convert("RGB"), rng)), kind=name, original=path.stem)
for _ in range(given.others):
    add(posts, photo := photos.pop(), kind=f"other photos of {source_of[photo]}")
for name, make in LOOK_ALIKES.items():
    for _ in range(given.each):
        first, second = make([Image.open(io.BytesIO(photos.pop())).convert("RGB") for _ in range(2)], rng)
        add(known, jpeg(first))
        add(posts, jpeg(second), kind=name)

for name, rows in (("known", known), ("posts", posts)):
    pd.DataFrame(rows).to_csv(given.out / f"{name}/table.csv", index=False)
with contextlib.redirect_stdout(sys.stderr):
    vaeclip.embed(given.out / "posts/table.csv", given.out / "store")
    vaeclip.match(given.out / "store", given.out / "known/table.csv", given.out / "matches")
distances = np.bitwise_count(pdq_bits("posts", posts)[:, None] ^ pdq_bits("known", known)).sum(2)
found = {
    "vaeclip": pd.read_parquet(given.out / "matches").query("confirmed")[["id", "known_id"]],
    "PDQ": pd.DataFrame(np.argwhere(distances <= PDQ_BITS), columns=["id", "known_id"]).astype(str),
}

# A copy counts if its own original is confirmed. Any other picture counts if anything is.
table = pd.DataFrame(posts)
for name, pairs in found.items():
    pairs = pairs.merge(table, on="id")
    table[name] = table["id"].isin(pairs["id"][pairs["original"].isna() | (pairs["original"] == pairs["known_id"])])
table = pd.concat([table, table[table["original"].notna()].assign(kind="all edits")])
print(table.groupby("kind", sort=False).agg(pictures=("id", "size"), **{name: (name, "sum") for name in found}))
