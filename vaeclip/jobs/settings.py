"""The settings of each command, put together from those of the packages that it uses."""

from typing import Literal

import pydantic
from pydantic import Field

from vaeclip.copies.settings import QuerySettings, SplitSettings
from vaeclip.corpus.settings import KnownSettings, LabelColumnSettings, LabelSettings
from vaeclip.detector.settings import (
    PRESETS,
    ROBUST_MATCHING,
    LoadSettings,
    MemorySettings,
    ModelSettings,
    VerdictSettings,
)
from vaeclip.errors import VaeclipError
from vaeclip.evaluation.settings import ReportSettings
from vaeclip.features.settings import CheckpointSettings, EncoderSettings, TextEncoderSettings
from vaeclip.papers.settings import MatcherSettings
from vaeclip.review.settings import CompareSettings, QueueSettings
from vaeclip.runtime.settings import RuntimeSettings
from vaeclip.settings import Heading
from vaeclip.store.settings import OutputSettings, StagingSettings


class JobSettings(RuntimeSettings, OutputSettings):
    pass


class ColumnSettings(RuntimeSettings, TextEncoderSettings):
    pass


class EmbedSettings(JobSettings, EncoderSettings, StagingSettings):
    pass


class KnownItemSettings(EmbedSettings):
    """How a corpus of known items is embedded."""

    for_known_items = True


class MatchSettings(KnownItemSettings):
    encoder: str = ""
    """Where the store's encoder is now, if it has moved."""


class SearchSettings(JobSettings, TextEncoderSettings, CheckpointSettings, QuerySettings):
    encoder: str = ""
    """Where the store's encoder is now, if it has moved."""
    text_encoder: str | None = None
    """Where the store's text encoder is now, if it has moved."""

    def check_query(self) -> None:
        if bool(self.id) == bool(self.image or self.text):
            raise VaeclipError("Say what to search for, with either --id, or --image, --text or both.")


class TrainSettings(JobSettings, MemorySettings, ModelSettings, SplitSettings):
    presets = PRESETS

    @property
    def remembers(self) -> bool:
        is_plain = self.preset == "default" and self.modalities == "both"
        return is_plain if self.remember is None else self.remember


class TuneSettings(TrainSettings):
    heading = Heading.TRAINING

    workers: int | None = Field(None, ge=1)
    """Give each trial this many Ray Train workers. Left out, only trials on large stores get one."""
    trials: int = Field(32, ge=1)
    """Settings to try. The first is the defaults."""


class EvaluateSettings(LoadSettings, ReportSettings, OutputSettings, LabelSettings):
    pass


class ScoreSettings(
    LoadSettings,
    CompareSettings,
    QueueSettings,
    VerdictSettings,
    KnownSettings,
    LabelColumnSettings,
    EmbedSettings,
    LabelSettings,
):
    encoder: str = ""
    """Where the model's encoder is now, if it has moved."""
    labels: str | None = None
    """A table of ids and verdicts, or a folder of them. Those posts and their copies get the verdicts."""


class RunSettings(QueueSettings, VerdictSettings, LabelColumnSettings, TrainSettings, EvaluateSettings, EmbedSettings):
    pass


class DemoSettings(TextEncoderSettings, CheckpointSettings, OutputSettings):
    pass


class FinetuneSettings(LabelColumnSettings, MatcherSettings, EmbedSettings, SplitSettings):
    heading = Heading.TRAINING
    presets = {"robust-matching": ROBUST_MATCHING}

    preset: Literal["default", "robust-matching"] = "default"
    """The second paper's procedure as published. Other settings override it."""
    layers: int | Literal["all"] = 1
    """Blocks to train at the top of each tower, or all for every weight."""
    matcher_epochs: int = Field(3, ge=1)
    """Most passes over the pairs."""
    matcher_batch_size: int = Field(64, ge=2)
    """Pairs in one step, over all workers."""
    matcher_learning_rate: float = Field(2e-5, gt=0)
    """Peak learning rate of the matching loss."""

    @pydantic.field_validator("layers")
    @classmethod
    def _at_least_one(cls, layers: int | str) -> int | str:
        if isinstance(layers, int) and layers < 1:
            raise ValueError("must be 1 or more, or all")
        return layers
