"""How posts are split into train, validation and test."""

from typing import Literal

from pydantic import Field

from vaeclip.corpus.settings import LabelSettings


class SplitSettings(LabelSettings):
    real_label: str | None = None
    """The class of real posts. Needed unless the labels or their header show it, as the words real and fake do."""
    split: Literal["auto", "grouped", "random", "time"] = "auto"
    """auto keeps the corpus's own split and draws what is missing by duplicate groups; the others ignore it."""
    split_by: str | None = None
    """A column whose values each stay on one side, such as event. With --split time, the column of times."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds the split and the training."""
