"""How posts are split into train, validation and test, and what `search` looks for."""

from typing import Literal

from pydantic import Field

from vaeclip.corpus.settings import LabelSettings
from vaeclip.settings import Heading, Settings


class SplitSettings(LabelSettings):
    real_label: str | None = None
    """The class of real posts. Needed unless the labels or their header show it, as the words real and fake do."""
    split: Literal["auto", "grouped", "random", "time"] = "auto"
    """auto keeps the corpus's own split and draws what is missing by duplicate groups; the others ignore it."""
    split_by: str | None = None
    """A column whose values each stay on one side, such as event. With --split time, the column of times."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds the split and the training."""


class QuerySettings(Settings):
    heading = Heading.SEARCH

    image: str | None = None
    """An image file to look for."""
    text: str | None = None
    """A text to look for among the posts' texts and in their pictures."""
    id: str | None = None
    """The id of a post of the store, to look for others like it."""
    top: int = Field(10, ge=1, le=1000)
    """Posts to show."""
    earliest: bool = False
    """Show the confirmed copies with the oldest first. If there are none, show the best posts in that order."""
    time_column: str | None = None
    """Column of the posts' times."""
