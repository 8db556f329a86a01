"""Which encoder runs, and in what arithmetic."""

from typing import Literal

from vaeclip.settings import DEFAULT_ENCODER, Heading, Settings


class CheckpointSettings(Settings):
    heading = Heading.ENCODER

    encoder: str = DEFAULT_ENCODER
    """A CLIP, Chinese-CLIP, SigLIP or SigLIP 2 checkpoint: a hub name, a folder or a URL."""


class EncoderSettings(CheckpointSettings):
    precision: Literal["auto", "int8", "bf16", "fp16", "fp32"] = "auto"
    """Arithmetic of the encoder. auto is the fastest that stays faithful to fp32 on this hardware."""
