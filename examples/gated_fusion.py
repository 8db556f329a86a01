"""A fusion module of your own. With this folder on PYTHONPATH:

vaeclip train STORE --out MODEL --fusion gated_fusion:GatedFusion
"""

from torch import Tensor, nn

from vaeclip.model.fusion import Fusion


class GatedFusion(Fusion):
    """Chooses between the semantic and style vectors in each dimension, where attention chooses for all at once."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.gate = nn.Linear(width, width)

    def forward(self, features: Tensor) -> Tensor:
        return (self.gate(features).softmax(1) * features).sum(1)
