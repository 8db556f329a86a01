"""The settings of the papers' networks and of their training."""

from typing import Literal

from pydantic import Field

from vaeclip.settings import Heading, Settings


class EarlyStoppingSettings(Settings):
    heading = Heading.TRAINING

    patience: int = Field(3, ge=0)
    """Stop after this many epochs without a gain on validation data, and keep the best. 0 keeps the last epoch."""


class MatcherSettings(EarlyStoppingSettings):
    heading = Heading.MATCHER

    mixture: Literal["anchored", "loss"] = "anchored"
    """anchored fixes the GMM's noisy component by random pairings; loss fits both to the per-pair loss."""
    gmm_threshold: float = Field(0.5, ge=0, le=1)
    """A pair is in the clean set if its probability of matching is at least this."""
    pair_weights: Literal["posterior", "look-ahead", "none"] = "posterior"
    """A pair's weight in the matching loss: its GMM posterior if clean, the twin's influence factor, or 1."""
    key_library: bool = False
    """Also train on each pair's nearest clean pairs."""
    matcher_epochs: int = Field(6, ge=1)
    """Most passes over the pairs."""
    matcher_batch_size: int = Field(256, ge=2)
    """Pairs in one step, over all workers."""
    matcher_learning_rate: float = Field(2e-4, gt=0)
    """Peak learning rate of the matching loss."""


class SupervisedSettings(EarlyStoppingSettings):
    """What the style VAE and the classifier share."""

    standardise: bool = True
    """Centre and scale the embeddings ahead of the network."""
    batch_size: int = Field(128, ge=1)
    """Posts in one step, over all workers."""
    learning_rate: float = Field(1e-3, gt=0)
    """Adam's learning rate for the style VAE, the fusion and the classifier."""


class StyleSettings(SupervisedSettings):
    heading = Heading.STYLE

    style: Literal["mlp", "conv", "none"] = "mlp"
    """The style VAE's layers."""
    kl_weight: float = Field(0.01, ge=0)
    """Weight of the KL term in the style VAE's loss."""
    style_epochs: int = Field(10, ge=1)
    """Most epochs for the style VAE."""


class NetworkSettings(MatcherSettings, StyleSettings):
    heading = Heading.CLASSIFIER

    matcher: bool = True
    """Train the noise-robust matcher and give the detector its output."""
    fusion: str = Field("attention", pattern=r"^(attention|mean|[\w.]+:\w+)$")
    """attention, mean, or module:Class for a subclass of vaeclip.model.fusion.Fusion."""
    similarity_weight: float = Field(1.0, ge=0)
    """Weight of the similarity loss."""
    similarity_scale: bool = True
    """Learn a scale and a bias for the cosine in the similarity loss."""
    similarity_width: int = Field(64, ge=1)
    """Width of the space that image and text share."""
    semantic_width: int = Field(64, ge=1)
    """Width of the semantic and fused vectors."""
    dropout: float = Field(0.3, ge=0, lt=1)
    """Dropout rate."""
    modality_dropout: float = Field(0.3, ge=0, lt=1)
    """Share of posts shown without their image or text, weighted so that absence says nothing of the class."""
    epochs: int = Field(10, ge=1)
    """Most epochs for the fusion and the classifier."""
