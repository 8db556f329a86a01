"""The settings that a model is trained with, and those that it is used with."""

from typing import Literal

import pydantic
from pydantic import Field

from vaeclip.evidence.settings import EvidenceSettings
from vaeclip.settings import Heading, Repeatable, Settings


class FoldSettings(Settings):
    """What decides the posts that each source of evidence is fitted on."""

    heading = Heading.DETECTOR

    modalities: Literal["both", "image", "text"] = "both"
    """What the detector may look at."""
    folds: int = Field(5, ge=1, le=20)
    """Networks in the ensemble. Each leaves out one fold of train, on which it is then calibrated."""
    discount_repeats: bool = True
    """Count each duplicate group once, however many posts it has."""


class ModelSettings(FoldSettings, EvidenceSettings):
    preset: Literal["default", "vae-clip", "robust-matching"] = "default"
    """A paper's method as published. Other settings override it."""
    calibrate: bool = True
    """Fit the final probabilities on held-out posts."""

    @pydantic.field_validator("calibrate")
    @classmethod
    def _weighs_custom_evidence(cls, calibrate: bool, given: pydantic.ValidationInfo) -> bool:
        if given.data.get("evidence") and not calibrate:
            raise ValueError("must be on, because the calibrator decides how much --evidence counts")
        return calibrate


_AS_PUBLISHED = {
    "folds": 1,
    "discount_repeats": False,
    "linear_paths": False,
    "similarity_scale": False,
    "standardise": False,
    "similarity_width": 512,
    "semantic_width": 256,
    "modality_dropout": 0.0,
    "calibrate": False,
    "epochs": 100,
    "patience": 100,
    "batch_size": 64,
}
ROBUST_MATCHING = {"mixture": "loss", "gmm_threshold": 0.99, "pair_weights": "look-ahead", "key_library": True}
PRESETS = {
    "vae-clip": _AS_PUBLISHED | {"matcher": False, "style": "conv", "style_epochs": 100},
    "robust-matching": _AS_PUBLISHED | ROBUST_MATCHING | {"style": "none", "similarity_weight": 0.0},
}


class MemorySettings(Settings):
    heading = Heading.DETECTOR

    remember: bool | None = None
    """Give copies of the labelled posts their verdicts. It is on, except under a preset or --modalities."""


class LoadSettings(Settings):
    heading = Heading.PLUGINS

    allow_fusion: Repeatable = []
    """A custom fusion, as module:Class, that a model may import when it is loaded."""
    allow_evidence: Repeatable = []
    """A custom source of evidence, as module:Class, that a model may import when it is loaded."""


class VerdictSettings(Settings):
    heading = Heading.SCORES

    prevalence: float | None = Field(None, gt=0, lt=1)
    """The share of these posts that you expect not to be real. Probabilities are shifted to it."""
    threshold: float | None = Field(None, ge=0, le=1)
    """Flag a post when 1 - p(real) is at least this. Left out, the prediction is the likeliest class."""
