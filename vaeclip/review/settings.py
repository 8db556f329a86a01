"""The spreadsheets that scoring writes for people."""

from pydantic import Field

from vaeclip.settings import Heading, Settings


class QueueSettings(Settings):
    heading = Heading.SCORES

    top: int | None = Field(None, ge=1, le=100_000)
    """Also write _review_queue.csv: this many of the most suspicious posts, one a duplicate group."""


class CompareSettings(Settings):
    heading = Heading.SCORES

    compare: str | None = None
    """Earlier scores, to summarise which posts changed verdict."""
