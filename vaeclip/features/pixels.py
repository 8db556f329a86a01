"""Pictures to an encoder's input. Pixels stay uint8 until they are on the encoder's device."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import scipy.fft
import torch
from PIL import Image
from torch.nn.functional import interpolate

from vaeclip.features.checkpoint import Checkpoint
from vaeclip.features.decode import as_seen, decode
from vaeclip.store.columns import content_hash

Inputs = dict[str, torch.Tensor]
# Decoding a JPEG at less than this multiple of the encoder's input size moves embeddings past the fidelity bar.
_DRAFT_MARGIN = 3


@dataclass(frozen=True)
class DecodedImage:
    hash: str
    phash: int
    inputs: Inputs


class Preprocessor:
    """Resizes and crops as the checkpoint's own processor does, with torch's vectorised uint8 kernels."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = checkpoint.preprocessing()
        siglip = checkpoint.family.startswith("siglip")
        self.mean = self.config.get("image_mean", [0.5] * 3 if siglip else [0.48145466, 0.4578275, 0.40821073])
        self.std = self.config.get("image_std", [0.5] * 3 if siglip else [0.26862954, 0.26130258, 0.27577711])
        self.mode = "bilinear" if self.config.get("resample", 3) == Image.Resampling.BILINEAR else "bicubic"
        self.side: int = checkpoint.config.get("vision_config", {}).get("image_size", 224)
        size = self.config.get("size", {} if siglip else self.side)
        # With a shortest edge, an image is scaled to that and cropped. Without, it is squeezed into the square.
        self.shortest_edge = size if isinstance(size, int) else size.get("shortest_edge")
        if not self.config.get("do_center_crop", not siglip):
            self.shortest_edge = None
        self.patcher = None
        if checkpoint.family == "siglip2":  # NaFlex: each image gets a grid of patches of its own shape
            from transformers import AutoImageProcessor

            self.patcher = AutoImageProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)

    def __call__(self, source: bytes | Image.Image) -> DecodedImage:
        if isinstance(source, bytes):
            content, image = source, decode(source, _DRAFT_MARGIN * self.side)
        else:
            image = as_seen(source)
            content = image.tobytes() + repr(image.size).encode()
        pixels = self._resize(image)
        inputs = {"pixel_values": pixels}
        if self.patcher:
            inputs = {name: batch[0] for name, batch in self.patcher([image], return_tensors="pt").items()}
        return DecodedImage(content_hash(content), perceptual_hash(pixels), inputs)

    def _resize(self, image: Image.Image) -> torch.Tensor:
        """[side, side, 3] uint8"""
        height = width = self.side
        if self.shortest_edge:
            # Only the middle of a long strip survives the crop, and scaling all of it could take gigabytes.
            left, top = (max(0, length - 16 * min(image.size)) // 2 for length in image.size)
            if left or top:
                image = image.crop((left, top, image.width - left, image.height - top))
            width, height = (int(self.shortest_edge * length / min(image.size)) for length in image.size)
        whole = _as_tensor(image)[None].permute(0, 3, 1, 2)
        scaled = interpolate(whole, (height, width), mode=self.mode, antialias=True)[0].permute(1, 2, 0)
        top, left = (height - self.side) // 2, (width - self.side) // 2
        return scaled[top : top + self.side, left : left + self.side, :3].contiguous()

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        """[B, side, side, 3] uint8 to [B, 3, side, side] floats. NaFlex patches come normalised."""
        if pixels.dtype != torch.uint8:
            return pixels
        mean, std = (torch.tensor(values, device=pixels.device)[:, None, None] for values in (self.mean, self.std))
        return (pixels.permute(0, 3, 1, 2).contiguous() - 255 * mean).div_(255 * std)


def _as_tensor(image: Image.Image) -> torch.Tensor:
    """[height, width, 3 or 4]. An image that Pillow keeps in one block is shared without a copy, as RGB and padding."""
    if 4 * image.width * image.height > Image.core.get_block_size() or Image.core.get_alignment() > 4:
        return torch.from_numpy(np.array(image))
    return torch.from_dlpack(pa.array(image).values).view(image.height, image.width, 4)


def perceptual_hash(pixels: torch.Tensor) -> int:
    """63 bits that survive resizing and re-compression: which low frequencies lie above their median."""
    small = interpolate(pixels[None].permute(0, 3, 1, 2), (32, 32), mode="bilinear", antialias=True)
    low = scipy.fft.dctn(small[0].numpy().sum(0, dtype=np.float32))[:8, :8].ravel()[1:]
    return int.from_bytes(np.packbits(low > np.median(low)).tobytes(), signed=True)
