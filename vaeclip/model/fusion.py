"""Ways to fuse the semantic and style vectors (Vae-Clip section 3.4)."""

import importlib

from torch import Tensor, nn

from vaeclip.errors import VaeclipError


class Fusion(nn.Module):
    """Maps [B, K, width] features to [B, width]. This one takes their mean; subclass it for your own."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, features: Tensor) -> Tensor:
        return features.mean(1)


class AttentionFusion(Fusion):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.project = nn.Linear(width, width)
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        """Eq. 13-15."""
        return (self.score(self.project(features)).softmax(1) * features).sum(1)


def find_fusion(name: str) -> type[Fusion]:
    if ":" not in name:
        return {"attention": AttentionFusion, "mean": Fusion}[name]
    module, _, attribute = name.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise VaeclipError(f"Cannot import the fusion {name} ({error}). Put its module on PYTHONPATH.") from None
    if not (isinstance(found, type) and issubclass(found, Fusion)):
        raise VaeclipError(f"The fusion {name} is not a subclass of vaeclip.model.fusion.Fusion.")
    return found
