"""The jobs on one GPU, without Ray: their speed beside transformers, and their agreement with the CPU.

python benchmarks/gpu.py FOLDER_OF_PHOTOS TABLE_OF_TEXTS.csv --out DIR
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image

import vaeclip
from vaeclip.features.sentences import MEANING, kept_sentence_group, without_links
from vaeclip.settings import DEFAULT_ENCODER, DEFAULT_TEXT_ENCODER
from vaeclip.store.reader import Store

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("photos", type=Path)
parser.add_argument("texts", help="with a column called text")
parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
parser.add_argument("--encoder", default=DEFAULT_ENCODER)
parser.add_argument("--text-encoder", default=DEFAULT_TEXT_ENCODER)
parser.add_argument("--posts", type=int, nargs=2, default=[4000, 24_000])
given = parser.parse_args()
CORES, BATCH = len(os.sched_getaffinity(0)), 128
ENCODERS = {"encoder": given.encoder, "text_encoder": given.text_encoder}


def corpus(n: int) -> Path:
    """A number after each photo's bytes and before each text makes it distinct, so that nothing is encoded once."""
    photos = [path.read_bytes() for path in sorted(given.photos.rglob("*.jpg"))]
    texts = [without_links(text)[:100] for text in pd.read_csv(given.texts)["text"]]
    (given.out / "images").mkdir(parents=True, exist_ok=True)
    posts = []
    for number in range(n):
        if not (path := given.out / f"images/{number}.jpg").exists():
            path.write_bytes(photos[number % len(photos)] + b"%d" % number)
        label = "fake" if number % len(photos) % 2 else "real"
        posts.append({"text": f"{number} {texts[number % len(texts)]}", "image": path, "label": label})
    pd.DataFrame(posts).to_csv(given.out / f"{n}.csv", index=False)
    return given.out / f"{n}.csv"


def seconds(job: Callable, *arguments: object, **settings: object) -> float:
    started = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        job(*arguments, **settings)
    return time.perf_counter() - started


def embed(table: Path, name: str = "cuda", **settings: object) -> None:
    vaeclip.embed(table, given.out / f"{name}-{table.stem}", workers=0, **ENCODERS | settings)


def embed_with_transformers(table: Path) -> None:
    """The same three vectors a post in bf16, with a DataLoader worker on each core."""
    towers, sentences = (
        transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16).cuda().eval() for name in ENCODERS.values()
    )
    processor = transformers.AutoProcessor.from_pretrained(given.encoder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.text_encoder)

    def prepare(posts: list[dict]) -> tuple[dict, dict]:
        texts, images = [post["text"] for post in posts], [Image.open(post["image"]).convert("RGB") for post in posts]
        pairs = processor(
            images=images, text=texts, padding="max_length", max_length=64, truncation=True, return_tensors="pt"
        )
        return dict(pairs), dict(tokenizer(texts, padding=True, return_tensors="pt"))

    posts = pd.read_csv(table).to_dict("records")
    for pairs, tokens in torch.utils.data.DataLoader(
        posts, BATCH, num_workers=CORES, collate_fn=prepare, pin_memory=True
    ):
        with torch.inference_mode():
            both = towers(input_ids=pairs["input_ids"].cuda(), pixel_values=pairs["pixel_values"].cuda().bfloat16())
            hidden = sentences(**{name: values.cuda() for name, values in tokens.items()}).last_hidden_state
            meanings = (hidden * tokens["attention_mask"].cuda()[..., None]).sum(1)
            torch.cat([both.image_embeds, both.text_embeds, meanings], dim=1).cpu()


def vectors(name: str, column: str) -> np.ndarray:
    store = Store(given.out / name)
    return np.stack(
        store.rows_at(np.arange(store.rows), [column], [kept_sentence_group(store, None)])[column].to_numpy()
    )


tiny, (small, large) = corpus(256), map(corpus, given.posts)
print(f"{torch.cuda.get_device_name()} and {CORES} cores. Torch {torch.__version__}.")
print(f"First embed of 256 posts, which compiles: {seconds(embed, tiny):.0f} s", flush=True)
seconds(embed_with_transformers, tiny)
for name, job in {"vaeclip": embed, "transformers": embed_with_transformers}.items():
    short, long = seconds(job, small), seconds(job, large)
    rate = (given.posts[1] - given.posts[0]) / (long - short)
    print(f"{name}: {short:.1f} s and {long:.1f} s, so {rate:.0f} more posts a second", flush=True)

seconds(embed, tiny, "fp32", precision="fp32")
print(f"Precision: {Store(given.out / 'cuda-256').manifest.precision}")
for column in ("image_embedding", "text_embedding", MEANING):
    cosines = (vectors("cuda-256", column).astype(float) * vectors("fp32-256", column)).sum(1)
    print(f"{column}: cosine to fp32 {cosines.mean():.4f} in the mean, {cosines.min():.4f} at worst", flush=True)

for device in ("cuda", "cpu"):
    model = given.out / f"model-{device}"
    took = seconds(vaeclip.train, given.out / f"cuda-{small.stem}", model, split="random", device=device, workers=0)
    print(f"train on {device}: {took:.0f} s, {vaeclip.Detector.load(model).card.validation}", flush=True)
