"""The rumour-style VAE over a text's embedding (Vae-Clip section 3.3)."""

import itertools

from torch import Tensor, nn

from vaeclip.model import losses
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
        """[B, D] -> [B, 16]: the mean of Eq. 6."""
        return self.encoder(text)[:, :STYLE_WIDTH]

    def losses(self, text: Tensor, labels: Tensor, noise: BatchRng | None) -> dict[str, Tensor]:
        """The three terms of Eq. 11, each [B]."""
        mean, log_variance = self.encoder(text).split(STYLE_WIDTH, dim=1)
        log_variance = log_variance.clamp(-20, 10)
        sample = mean if noise is None else mean + (log_variance / 2).exp() * noise.normal(mean)
        return {
            "reconstruction": losses.reconstruction_loss(self.decoder(sample)[:, : text.shape[1]], text),
            "kl": losses.kl_to_standard_normal(mean, log_variance),
            "label": losses.label_loss(self.predictor(mean), labels),
        }


def _perceptrons(width: int) -> tuple[nn.Module, nn.Module]:
    return (
        nn.Sequential(nn.Linear(width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 2 * STYLE_WIDTH)),
        nn.Sequential(nn.Linear(STYLE_WIDTH, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, width)),
    )


def _convolutions(width: int) -> tuple[nn.Module, nn.Module]:
    """The paper does not say which normalisation. One within each post keeps posts independent of their batch."""
    length = -(-width // 16)
    encoder = nn.Sequential(nn.Unflatten(1, (1, width)))
    for narrow, wide in itertools.pairwise(_CHANNELS):
        encoder.extend([nn.Conv1d(narrow, wide, 3, 2, 1), nn.GroupNorm(1, wide), nn.ReLU()])
    encoder.extend([nn.Flatten(), nn.Linear(_CHANNELS[-1] * length, 2 * STYLE_WIDTH)])
    decoder = nn.Sequential(nn.Linear(STYLE_WIDTH, _CHANNELS[-1] * length), nn.Unflatten(1, (_CHANNELS[-1], length)))
    for wide, narrow in itertools.pairwise(reversed(_CHANNELS)):
        decoder.extend([nn.GroupNorm(1, wide), nn.ReLU(), nn.ConvTranspose1d(wide, narrow, 3, 2, 1, 1)])
    return encoder, decoder.append(nn.Flatten())
