"""Which encoder runs, and in what arithmetic."""

import os
from typing import Literal, Self

from vaeclip.settings import DEFAULT_ENCODER, DEFAULT_TEXT_ENCODER, Heading, Settings


class CheckpointSettings(Settings):
    heading = Heading.ENCODER

    encoder: str = DEFAULT_ENCODER
    """A CLIP, Chinese-CLIP, SigLIP or SigLIP 2 checkpoint: a hub name, a folder or a URL."""


class TextEncoderSettings(Settings):
    heading = Heading.ENCODER

    text_encoder: str | None = None
    """A BERT-family sentence encoder, or none. Left out, a store keeps its own; a new one gets a multilingual mpnet."""


class EncoderSettings(TextEncoderSettings, CheckpointSettings):
    precision: Literal["auto", "int8", "bf16", "fp16", "fp32"] = "auto"
    """Arithmetic of the encoder. auto is the fastest that stays faithful to fp32 on this hardware."""

    def preferring_fp32(self) -> Self:
        """For embeddings that are to go with others in fp32. A precision that the user has named still wins."""
        return self if "precision" in self.model_fields_set else self.model_copy(update={"precision": "fp32"})


def default_text_encoder() -> str:
    """A site without access to the hub can set this variable once, and leave its scripts as they are."""
    return os.environ.get("VAECLIP_TEXT_ENCODER") or DEFAULT_TEXT_ENCODER
