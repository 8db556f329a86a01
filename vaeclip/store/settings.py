"""How an output is written, and how a corpus is cut into a store's parts."""

from typing import Any

import pydantic
from pydantic import Field

from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import redact
from vaeclip.settings import Heading, Settings, as_list


class OutputSettings(Settings):
    heading = Heading.OUTPUT

    overwrite: bool = False
    """Replace the output of a different job."""


class StagingSettings(OutputSettings, CorpusSettings):
    heading = Heading.CORPUS

    allow_missing_images: bool = False
    """Go on even if most of the named images cannot be found."""
    image_root: list[str] = []
    """A folder outside the corpus's own from which images may be read. Give it once for each such folder."""
    allow_removals: bool = False
    """Go on even if the corpus has lost over 5% of the posts or images that the output holds."""
    shard_size: int = Field(1024, ge=1)
    """Work in one part of the store, counted in images. A short text is a third of one."""

    @pydantic.field_validator("image_root", mode="before")
    @classmethod
    def _absolute_folders(cls, given: Any) -> list[str]:
        from vaeclip import storage

        folders = [storage.absolute(str(folder)) for folder in as_list(given)]
        if any(redact(folder) != folder for folder in folders):
            raise ValueError("stores record this folder, so give its credentials in the environment")
        return folders
