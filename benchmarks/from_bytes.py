"""From JPEG bytes to embeddings, without Ray: decoding on one core, and on a GPU the whole path beside transformers.

python benchmarks/from_bytes.py FOLDER_OF_PHOTOS [--encoder ENCODER]
"""

import argparse
import io
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from PIL import Image

from vaeclip.features.backbone import Backbone, load_model
from vaeclip.features.checkpoint import find_checkpoint
from vaeclip.features.pixels import Preprocessor
from vaeclip.features.post_encoder import decode_all
from vaeclip.settings import DEFAULT_ENCODER

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("photos", type=Path)
parser.add_argument("--encoder", default=DEFAULT_ENCODER)
given = parser.parse_args()
photos = [path.read_bytes() for path in sorted(given.photos.rglob("*.jpg"))]
checkpoint, cores = find_checkpoint(given.encoder), len(os.sched_getaffinity(0))
ours, theirs = Preprocessor(checkpoint), transformers.AutoImageProcessor.from_pretrained(checkpoint.folder)
torch.set_num_threads(1)


def stock_pixels(some: list[bytes]) -> torch.Tensor:
    return theirs([Image.open(io.BytesIO(photo)).convert("RGB") for photo in some], return_tensors="pt")["pixel_values"]


def rate(work, size: int, threads: int = 1, repeats: int = 1) -> float:
    """Images a second, after a warm-up."""
    many = photos * repeats
    batches = [many[start : start + size] for start in range(0, len(many), size)]
    with ThreadPoolExecutor(threads) as pool:
        work(batches[0])
        started = time.perf_counter()
        list(pool.map(work, batches))
        return len(many) / (time.perf_counter() - started)


def report(title: str, fast: float, stock: float) -> None:
    print(f"{title}: vaeclip {fast:.0f} images/s, Pillow + transformers {stock:.0f}: {fast / stock:.2f}x")


report("Decode and resize, one core", rate(lambda some: list(map(ours, some)), 32), rate(stock_pixels, 32))
if torch.cuda.is_available():
    backbone, model = Backbone(checkpoint, device="cuda"), load_model(checkpoint).to("cuda", torch.bfloat16)

    def fast(some: list[bytes]) -> None:
        backbone([picture.inputs for picture in decode_all(ours, enumerate(some), cores).values()])

    @torch.inference_mode()
    def stock(some: list[bytes]) -> None:
        model.get_image_features(pixel_values=stock_pixels(some).to("cuda", torch.bfloat16)).pooler_output.cpu()

    report(f"{torch.cuda.get_device_name()}, {cores} cores", rate(fast, 1024, 2, 20), rate(stock, 128, cores, 20))
