"""What the text encoder adds to `embed` on distinct short posts, and its speed beside transformers.

python benchmarks/text_encoder.py CORPORA/fakeddit/posts.csv --out DIR
"""

import argparse
import contextlib
import shutil
import sys
import time
from pathlib import Path

import pandas as pd
import torch
import transformers

import vaeclip
from vaeclip.features.checkpoint import TEXT, find_checkpoint
from vaeclip.features.fast_model import has_bf16
from vaeclip.features.sentence_encoder import SentenceEncoder
from vaeclip.settings import DEFAULT_TEXT_ENCODER
from vaeclip.threads import cores

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("table", type=lambda path: Path(path).resolve(), help="with the columns text and image")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--posts", type=int, default=1000)
given = parser.parse_args()
given.out.mkdir(parents=True, exist_ok=True)
posts = pd.read_csv(given.table).drop_duplicates("text").drop_duplicates("image").sample(given.posts, random_state=0)
posts["image"] = f"{given.table.parent}/" + posts["image"]


def seconds(work, *arguments: object, **settings: object) -> float:
    started = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        work(*arguments, **settings)
    return time.perf_counter() - started


def embed(n: int, text_encoder: str) -> float:
    posts[:n].to_csv(table := given.out / "posts.csv", index=False)
    shutil.rmtree(store := given.out / "store", ignore_errors=True)
    return seconds(
        vaeclip.embed, table, store, text_encoder=text_encoder, image_root=str(given.table.parent), workers=0
    )


@torch.inference_mode()
def with_transformers(texts: list[str]) -> None:
    """In batches of like length, as sentence-transformers does."""
    texts = sorted(texts, key=len)
    for start in range(0, len(texts), 32):
        model(
            **tokenizer(texts[start : start + 32], padding=True, truncation=True, max_length=128, return_tensors="pt")
        )


embed(8, DEFAULT_TEXT_ENCODER)  # downloads, compiles and imports, which happen once
without, with_it = (embed(given.posts, name) for name in ("none", DEFAULT_TEXT_ENCODER))
print(
    f"embed: {without:.1f} s without it and {with_it:.1f} s with it, which keeps {without / with_it:.1%} of the speed"
)

ours = SentenceEncoder(find_checkpoint(DEFAULT_TEXT_ENCODER, kind=TEXT), "auto", "cpu", cores())
tokenizer = transformers.AutoTokenizer.from_pretrained(ours.checkpoint.folder)
model = transformers.AutoModel.from_pretrained(ours.checkpoint.folder, dtype="bfloat16" if has_bf16() else "float32")
torch.set_num_threads(cores())
for name, encode in ((f"vaeclip, {ours.precision}", ours.encode), (f"transformers, {model.dtype}", with_transformers)):
    encode(posts["text"][:32].tolist())
    print(f"{name}: {given.posts / seconds(encode, posts['text'].tolist()):.1f} texts a second")
