"""Image bytes to the picture that a person would see."""

import io
import warnings

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

from vaeclip.corpus.images import MAX_IMAGE_BYTES

MAX_PIXELS = 150_000_000
# Naming the formats keeps Pillow from handing a stray file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "HEIF", "BMP", "TIFF")

pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnusableImage(Exception):
    """Its message is the post's status."""


def decode(content: bytes, at_least: int) -> Image.Image:
    """An upright RGB image. A large JPEG is decoded at reduced size, with no side under `at_least` pixels."""
    if len(content) > MAX_IMAGE_BYTES:
        raise UnusableImage("image_too_large")
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, (at_least, at_least))
        image.load()
        return as_seen(image)
    except Image.DecompressionBombError:
        raise UnusableImage("image_too_large") from None
    except MemoryError:
        raise
    except Exception:  # each of Pillow's decoders fails in its own way
        raise UnusableImage("image_unreadable") from None


def as_seen(image: Image.Image) -> Image.Image:
    """Turn an image upright, scale 16 bits to 8, and put transparency on white."""
    if image.getexif().get(0x0112, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        colour = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(colour, mask=colour)
    return image if image.mode == "RGB" else image.convert("RGB")
