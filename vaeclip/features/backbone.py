"""Both towers of a checkpoint, on the fastest path that this hardware runs faithfully."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from vaeclip.features import probes
from vaeclip.features.checkpoint import Checkpoint
from vaeclip.features.fast_model import (
    FastModel,
    copy_sharing_weights,
    has_bf16,
    has_dot_products,
    load_pretrained,
    stack,
)
from vaeclip.features.pixels import Inputs, Preprocessor
from vaeclip.features.windows import WindowTokenizer

# Batches are padded to these sizes. On a CPU, larger ones are no faster.
_BATCH = {"cpu": {"image": 4, "text": 8}, "cuda": {"image": 128, "text": 256}}


def load_model(checkpoint: Checkpoint) -> Any:
    remedy = "Use a checkpoint with both towers: a classifier or a single tower will not do."
    return load_pretrained(checkpoint, unused=["logit_"], remedy=remedy)


def modality_of(inputs: Inputs) -> str:
    return "text" if "input_ids" in inputs else "image"


def run_tower(model: Any, preprocessor: Preprocessor, batch: Inputs) -> Any:
    """The output of the tower that the batch is for."""
    if modality_of(batch) == "text":
        return model.get_text_features(**batch)
    pixels = preprocessor.normalise(batch["pixel_values"]).to(next(model.vision_model.parameters()).dtype)
    return model.get_image_features(**batch | {"pixel_values": pixels})


def unit_vectors(model: Any, preprocessor: Preprocessor, batch: Inputs) -> torch.Tensor:
    """[B, width] unit vectors."""
    return normalize(run_tower(model, preprocessor, batch).pooler_output.float(), dim=-1)


class Backbone(FastModel):
    pools = True  # whether only the pooled output is wanted, so that the last block can skip the other tokens

    def __init__(self, checkpoint: Checkpoint, precision: str = "auto", device: str = "cpu", threads: int = 1) -> None:
        super().__init__(checkpoint, precision, device, threads)

    def __call__(self, items: list[Inputs]) -> np.ndarray:
        """[N, width] unit vectors for preprocessed images, or for windows of text."""
        if not items:
            return np.zeros((0, self.checkpoint.width), dtype=np.float32)
        size = _BATCH[self.device][modality_of(items[0])]
        padded = items + [items[-1]] * (-len(items) % size)
        return self._run_batches([padded[start : start + size] for start in range(0, len(padded), size)])[: len(items)]

    def _load(self) -> Any:
        model = load_model(self.checkpoint)
        self.preprocessor, self.tokenizer = Preprocessor(self.checkpoint), WindowTokenizer(self.checkpoint)
        return model

    def _forward(self, model: Any, batch: Inputs) -> torch.Tensor:
        return unit_vectors(model, self.preprocessor, batch)

    def _probes(self) -> list[list[Inputs]]:
        return list(probes.TO_CHECK.inputs(self.preprocessor, self.tokenizer).values())

    def _on_cpu(self, precision: str) -> Any:
        from vaeclip.features.fused import FusedBlocks, ProbeAttention
        from vaeclip.features.graph import ACTIVATIONS, clip_graph

        model, family = copy_sharing_weights(self.reference), self.checkpoint.family
        towers = {}  # by modality: its module, its number of tokens, and the only token that it pools, if there is one
        if family != "siglip2":  # NaFlex masks its padding patches, which the graph cannot do
            patches = model.vision_model.embeddings.num_positions
            towers["image"] = (model.vision_model, patches, None if family == "siglip" else 0)
        if family != "chinese_clip":  # its text tower is a BERT, whose blocks differ from the graph's
            length = self.tokenizer.length
            towers["text"] = (model.text_model, length, None if family == "clip" else length - 1)
        for modality, (tower, tokens, pooled) in towers.items():
            blocks = tower.encoder
            if blocks.config.hidden_act in ACTIVATIONS:
                layout = {
                    "shape": (_BATCH["cpu"][modality], tokens),
                    "causal": (family, modality) == ("clip", "text"),
                    "pooled": pooled if self.pools else None,
                }
                tower.encoder = FusedBlocks(
                    partial(clip_graph, blocks.layers, blocks.config, **layout),  # type: ignore[arg-type]
                    name=f"{self.checkpoint.weights}/{modality}/{len(blocks.layers)}/{layout}",
                    int8=partial(self._statistics, model, blocks, modality) if precision == "int8" else None,
                    bf16=precision != "fp32" and has_bf16(),
                    dot_products=has_dot_products(),
                    threads=self.threads,
                )
        if precision != "fp32" and has_bf16() and family != "siglip2":
            embeddings = model.vision_model.embeddings
            embeddings.patch_embedding = copy.deepcopy(embeddings.patch_embedding).bfloat16()
        if family == "siglip" and self.pools:
            model.vision_model.head.attention = ProbeAttention(model.vision_model.head)
        return model

    def _statistics(self, model: Any, blocks: Any, tower: str) -> probes.Statistics:
        batch = stack(probes.TO_BALANCE.inputs(self.preprocessor, self.tokenizer)[tower])
        return probes.input_statistics(blocks, lambda: run_tower(model, self.preprocessor, batch))

    def _on_gpu(self, dtype: torch.dtype) -> Any:
        model = super()._on_gpu(dtype)
        # The patch convolution's output is transposed in memory. Every residual sum would inherit that slow layout.
        model.vision_model.embeddings.register_forward_hook(lambda module, inputs, output: output.contiguous())
        # Where Triton finds no C compiler, the blocks run uncompiled.
        torch._dynamo.config.suppress_errors = True
        for tower in (model.vision_model, model.text_model):
            for block in getattr(tower.encoder, "layers", ()):
                block.compile(dynamic=False)
        return model
