"""Texts to windows of tokens, in the form that each family was trained on."""

import threading
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from vaeclip.errors import VaeclipError
from vaeclip.features.checkpoint import Checkpoint
from vaeclip.features.pixels import Inputs

# Chinese-CLIP's BERT has 512 positions, but it was trained on 52.
_CHINESE_CLIP_TOKENS = 52
_FEWEST_WORDS = 5


class Window(NamedTuple):
    inputs: Inputs
    tokens: int  # how many of the text's own it holds, which is its weight in the text's embedding


class WindowTokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        # Without its vocabulary, transformers makes a tokenizer that knows only the special tokens.
        if len(self.tokenizer) <= len(self.tokenizer.added_tokens_decoder) + _FEWEST_WORDS:
            raise VaeclipError(
                f"The tokenizer of the encoder {checkpoint.name} has no vocabulary, so all texts would look alike to "
                "it. Save its tokenizer files beside it."
            )
        self.lock = threading.Lock()
        # SigLIP saw lower-cased text, padded to full length, with no mask. Its tokenizers do not all know that.
        self.siglip = checkpoint.family.startswith("siglip")
        positions = checkpoint.config.get("text_config", {}).get("max_position_embeddings", 64 if self.siglip else 77)
        self.length = min(positions, _CHINESE_CLIP_TOKENS) if checkpoint.family == "chinese_clip" else positions
        self.masked = checkpoint.family == "chinese_clip"  # CLIP's causal attention never sees its padding
        # The special tokens around a text are found by tokenising one letter with and without them.
        bare = self.tokenizer("a", add_special_tokens=False)["input_ids"]
        framed = self.tokenizer("a")["input_ids"]
        start = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
        self.prefix, self.suffix = framed[:start], framed[start + len(bare) :]

    def __call__(self, texts: list[str]) -> list[list[Window]]:
        """The windows of each text."""
        if not texts:
            return []
        with self.lock:
            encoded = self.tokenizer([t.lower() if self.siglip else t for t in texts], add_special_tokens=False)
        room = self.length - len(self.prefix) - len(self.suffix)
        return [
            [self._window(ids[start : start + room]) for start in range(0, len(ids) or 1, room)]
            for ids in encoded["input_ids"]
        ]

    def _window(self, ids: list[int]) -> Window:
        framed = self.prefix + ids + self.suffix
        inputs = {"input_ids": torch.tensor(framed + [self.tokenizer.pad_token_id] * (self.length - len(framed)))}
        if self.masked:
            inputs["attention_mask"] = (torch.arange(self.length) < len(framed)).long()
        return Window(inputs, len(ids) or 1)
