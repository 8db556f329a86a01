"""An encoder cut in two for fine-tuning: the frozen blocks, which run once, and the top blocks, which train."""

from typing import Any

import torch
from torch import Tensor, nn

from vaeclip.features.backbone import Backbone, copy_sharing_weights, features, load_model, run_tower
from vaeclip.features.checkpoint import Checkpoint
from vaeclip.features.pixels import Inputs, Preprocessor


def blocks_of(tower: Any) -> nn.ModuleList:
    return tower.encoder.layers if hasattr(tower.encoder, "layers") else tower.encoder.layer


def towers_of(model: Any) -> tuple[Any, Any]:
    return model.vision_model, model.text_model


class FrozenBlocks(Backbone):
    """Gives [N, tokens, width] float16: what enters the top `layers` blocks."""

    pools = False

    def __init__(self, checkpoint: Checkpoint, layers: int, precision: str, device: str, threads: int) -> None:
        self.layers = layers
        super().__init__(checkpoint, precision, device, threads)

    def _load(self) -> Any:
        model = load_model(self.checkpoint)
        model.vision_model.use_head = False
        for tower in towers_of(model):
            del blocks_of(tower)[-self.layers :]
            tower.post_layernorm = tower.final_layer_norm = nn.Identity()
        return model

    def _forward(self, batch: Inputs) -> Tensor:
        return run_tower(self.model, self.preprocessor, batch).last_hidden_state.half().contiguous()


class _Given(nn.Module):
    """Stands where a tower's embeddings were, and returns what the frozen blocks gave."""

    hidden: Tensor

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return self.hidden


class Trainable:
    """The checkpoint's model with its top blocks, or all of it, open to training."""

    def __init__(self, checkpoint: Checkpoint, layers: int | str, from_frozen: bool, mixed: bool, device: str) -> None:
        # It stays in eval mode: dropout would make the gradients depend on the number of workers.
        self.model = load_model(checkpoint).requires_grad_(layers == "all").to(device)
        self.preprocessor, self.device, self.mixed = Preprocessor(checkpoint), device, mixed
        self.scale = min(100.0, self.model.logit_scale.exp().item())
        self.running = copy_sharing_weights(self.model)
        for tower in towers_of(self.running) if isinstance(layers, int) else ():
            blocks_of(tower)[-int(layers) :].requires_grad_(True)
            if from_frozen:
                del blocks_of(tower)[: -int(layers)]
                tower.embeddings, tower.pre_layrnorm = _Given(), nn.Identity()  # CLIP's spelling

    def parameters(self) -> dict[str, Tensor]:
        return {
            name: values
            for name, values in self.model.named_parameters()
            if values.requires_grad and "logit_" not in name
        }

    def __call__(self, batch: Inputs) -> Tensor:
        """[B, width] unit vectors. With `from_frozen`, the batch has `hidden` in place of pixels."""
        batch = {name: values.to(self.device) for name, values in batch.items()}
        if "hidden" in batch:
            hidden, is_text = batch.pop("hidden").float(), "input_ids" in batch
            towers_of(self.running)[is_text].embeddings.hidden = hidden
            batch |= {} if is_text else {"pixel_values": hidden}
        with torch.autocast(self.device.partition(":")[0], torch.bfloat16, enabled=self.mixed):
            return features(self.running, self.preprocessor, batch)
