"""Where a job runs."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from vaeclip.errors import VaeclipError
from vaeclip.settings import Heading, Settings


class RuntimeSettings(Settings):
    heading = Heading.RUNTIME

    workers: int | None = Field(None, ge=0)
    """Ray workers; 0 works in this process. Left out, it follows the cluster, and a small local job skips Ray."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the work runs."""

    def check_callbacks(self, callbacks: Sequence[Any]) -> None:
        if callbacks and self.workers == 0:
            raise VaeclipError("Callbacks are called by Ray Train, which workers=0 does not use. Drop one of the two.")
