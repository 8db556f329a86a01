"""Ways to fuse the semantic and style vectors (Vae-Clip section 3.4)."""

from torch import Tensor, nn

from vaeclip.papers import vae_clip
from vaeclip.plugins import Plugin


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
        scores = vae_clip.attention_scores(self.project, self.score, features)
        return vae_clip.fused_features(vae_clip.attention_weights(scores), features)


def find_fusion(name: str) -> type[Fusion]:
    built_in = {"attention": AttentionFusion, "mean": Fusion}
    return built_in.get(name) or Plugin("fusion", name).load(Fusion)
