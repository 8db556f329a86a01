"""The rumour-style VAE over a text's embedding (Vae-Clip section 3.3)."""

import itertools
import math

from torch import Tensor, nn

from vaeclip.papers import vae_clip
from vaeclip.papers.batch_rng import BatchRng

STYLE_WIDTH = 16
_HIDDEN = 96
_CHANNELS = (1, 64, 128, 256, 512)  # Table 2


class StyleVae(nn.Module):
    def __init__(self, width: int, classes: int, layers: str) -> None:
        super().__init__()
        self.encoder, self.decoder = _convolutions(width) if layers == "conv" else _perceptrons(width)
        self.predictor = nn.Linear(STYLE_WIDTH, classes)

    def forward(self, text: Tensor) -> Tensor:
        """[B, D] -> [B, 16]: the style vector, which is the mean of its distribution."""
        return vae_clip.style_distribution(self.encoder, text)[0]

    def losses(self, text: Tensor, labels: Tensor, kl_weight: float, rng: BatchRng | None) -> dict[str, Tensor]:
        """The total as "loss", and its three terms, each [B]. Without `rng`, the mean stands in for a sample."""
        mean, log_variance = vae_clip.style_distribution(self.encoder, text)
        style = mean if rng is None else vae_clip.sample_style(mean, log_variance, rng.normal(mean))
        rebuilt = self.decoder(style)[:, : text.shape[1]]  # the convolutions round the width up
        reconstruction = vae_clip.reconstruction_loss(rebuilt, text)
        kl = vae_clip.kl_to_standard_normal(mean, log_variance)
        label = vae_clip.label_loss(vae_clip.style_label_logits(self.predictor, mean), labels)
        total = vae_clip.style_loss(vae_clip.vae_loss(reconstruction, kl, kl_weight), label)
        return {"loss": total, "reconstruction": reconstruction, "kl": kl, "label": label}


def _perceptrons(width: int) -> tuple[nn.Module, nn.Module]:
    return (
        nn.Sequential(nn.Linear(width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 2 * STYLE_WIDTH)),
        nn.Sequential(nn.Linear(STYLE_WIDTH, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, width)),
    )


def _convolutions(width: int) -> tuple[nn.Module, nn.Module]:
    """The paper does not say how it normalises. GroupNorm works within each post, so none depends on its batch."""
    length = math.ceil(width / 16)  # each of the four layers halves it
    encoder = nn.Sequential(nn.Unflatten(1, (1, width)))
    for narrow, wide in itertools.pairwise(_CHANNELS):
        encoder.extend([nn.Conv1d(narrow, wide, 3, 2, 1), nn.GroupNorm(1, wide), nn.ReLU()])
    encoder.extend([nn.Flatten(), nn.Linear(_CHANNELS[-1] * length, 2 * STYLE_WIDTH)])
    decoder = nn.Sequential(nn.Linear(STYLE_WIDTH, _CHANNELS[-1] * length), nn.Unflatten(1, (_CHANNELS[-1], length)))
    for wide, narrow in itertools.pairwise(reversed(_CHANNELS)):
        decoder.extend([nn.GroupNorm(1, wide), nn.ReLU(), nn.ConvTranspose1d(wide, narrow, 3, 2, 1, 1)])
    return encoder, decoder.append(nn.Flatten())
