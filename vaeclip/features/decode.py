"""Image bytes to the picture that a person would see."""

import functools
import io
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

from vaeclip.corpus.images import MAX_IMAGE_BYTES

MAX_SIDE = 65_500  # as in JPEG
MAX_PIXELS = 52_000_000
MAX_JPEG_PIXELS = 150_000_000  # unless it is progressive, a JPEG is never in memory at its full size
_LARGE_PIXELS = 16_000_000  # an image with more takes hundreds of megabytes to decode
# Naming the formats keeps Pillow from handing a stray file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "HEIF", "BMP", "TIFF")

pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnusableImage(Exception):
    """Its message is the post's status."""


def decode(content: bytes, at_least: int) -> Image.Image:
    """An upright RGB image. A large one comes at reduced size, with about `at_least` pixels or more a side."""
    if len(content) > MAX_IMAGE_BYTES:
        raise UnusableImage("image_too_large")
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        pixels, longest_side = image.width * image.height, max(image.size)
        image.draft(None, (at_least, at_least))
        in_memory = pixels if image.info.get("progressive") else image.width * image.height
        if longest_side > MAX_SIDE or pixels > MAX_JPEG_PIXELS or in_memory > MAX_PIXELS:
            raise Image.DecompressionBombError
        if in_memory > _LARGE_PIXELS or pixels > MAX_PIXELS:
            return _large_image_thread(os.getpid()).submit(_shrunk, image, at_least).result()
        image.load()
        return as_seen(image)
    except Image.DecompressionBombError:
        raise UnusableImage("image_too_large") from None
    except MemoryError:
        raise
    except Exception:  # each of Pillow's decoders fails in its own way
        raise UnusableImage("image_unreadable") from None


@functools.cache
def _large_image_thread(process: int) -> ThreadPoolExecutor:
    """Large images take turns on one thread. A lock would not do, since each thread's heap keeps what it has freed."""
    return ThreadPoolExecutor(1)


def _shrunk(image: Image.Image, at_least: int) -> Image.Image:
    """Decode and shrink. A large strip is halved even below `at_least`, so that later copies of it stay small."""
    with closing(image):
        image.load()
        least = 2 if image.width * image.height > _LARGE_PIXELS else 1
        return as_seen(image).reduce(max(least, min(image.size) // at_least))


def as_seen(image: Image.Image) -> Image.Image:
    """Turn an image upright, scale 16 bits to 8, and put transparency on white."""
    if image.getexif().get(0x0112, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        colour = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(colour, mask=colour)
    return image if image.mode == "RGB" else image.convert("RGB")
