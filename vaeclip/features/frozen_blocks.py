"""An encoder cut in two for fine-tuning: the frozen blocks, which run once, and the top blocks, which train."""

from typing import Any

import torch
from torch import Tensor, nn

from vaeclip.features.backbone import Backbone, load_model, modality_of, run_tower, unit_vectors
from vaeclip.features.checkpoint import Checkpoint
from vaeclip.features.fast_model import copy_sharing_weights
from vaeclip.features.pixels import Inputs, Preprocessor


def blocks_of(tower: Any) -> nn.ModuleList:
    return tower.encoder.layers if hasattr(tower.encoder, "layers") else tower.encoder.layer


def towers_of(model: Any) -> dict[str, Any]:
    """By modality."""
    return {"image": model.vision_model, "text": model.text_model}


class FrozenBlocks(Backbone):
    """Gives [N, tokens, width] float16: what enters the top `layers` blocks."""

    pools = False

    def __init__(self, checkpoint: Checkpoint, layers: int, precision: str, device: str, threads: int) -> None:
        self.layers = layers
        super().__init__(checkpoint, precision, device, threads)

    def _load(self) -> Any:
        model = super()._load()
        model.vision_model.use_head = False
        for tower in towers_of(model).values():
            del blocks_of(tower)[-self.layers :]
            tower.post_layernorm = tower.final_layer_norm = nn.Identity()
        return model

    def _forward(self, model: Any, batch: Inputs) -> Tensor:
        return run_tower(model, self.preprocessor, batch).last_hidden_state.half().contiguous()


class _GivenHidden(nn.Module):
    """Stands where a tower's embeddings were, and returns what the frozen blocks gave."""

    hidden: Tensor

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return self.hidden


class TrainableEncoder:
    """The checkpoint's model with its top blocks, or all of it, open to training.

    With `from_hidden`, it is given what `FrozenBlocks` computed, and runs only the top blocks.
    """

    def __init__(
        self, checkpoint: Checkpoint, layers: int | str, *, from_hidden: bool, mixed_precision: bool, device: str
    ) -> None:
        # It stays in eval mode: dropout would make the gradients depend on the number of workers.
        self.model = load_model(checkpoint).requires_grad_(layers == "all").to(device)
        self.preprocessor, self.device, self.mixed_precision = Preprocessor(checkpoint), device, mixed_precision
        self.scale = min(100.0, self.model.logit_scale.exp().item())
        self.running = copy_sharing_weights(self.model)  # this one is cut down, while `model` stays whole for saving
        if isinstance(layers, int):
            for tower in towers_of(self.running).values():
                blocks_of(tower)[-layers:].requires_grad_(True)
                if from_hidden:
                    del blocks_of(tower)[:-layers]
                    tower.embeddings, tower.pre_layrnorm = _GivenHidden(), nn.Identity()  # CLIP's spelling

    def parameters(self) -> dict[str, Tensor]:
        return {
            name: values
            for name, values in self.model.named_parameters()
            if values.requires_grad and "logit_" not in name
        }

    def __call__(self, batch: Inputs) -> Tensor:
        """[B, width] unit vectors. With `from_hidden`, the batch has `hidden` in place of pixels."""
        batch = {name: values.to(self.device) for name, values in batch.items()}
        if "hidden" in batch:
            hidden, modality = batch.pop("hidden").float(), modality_of(batch)
            towers_of(self.running)[modality].embeddings.hidden = hidden
            if modality == "image":
                batch["pixel_values"] = hidden  # transformers insists on this argument, which `_GivenHidden` ignores
        with torch.autocast(self.device.partition(":")[0], torch.bfloat16, enabled=self.mixed_precision):
            return unit_vectors(self.running, self.preprocessor, batch)
