"""Which sources of evidence a detector has."""

import pydantic

from vaeclip.manifest import Schema
from vaeclip.papers.settings import NetworkSettings
from vaeclip.plugins import CLASS_NAME, Plugin
from vaeclip.settings import Heading, Repeatable


class EvidenceSettings(NetworkSettings):
    heading = Heading.DETECTOR

    linear_paths: bool = True
    """Add linear paths from the embeddings and character n-grams past the network. Needs --calibrate."""
    evidence: Repeatable = []
    """A source of evidence of your own, as module:Class. Give it once for each. Needs --calibrate."""

    @pydantic.field_validator("evidence")
    @classmethod
    def _named_as_classes(cls, names: list[str]) -> list[str]:
        if not all(CLASS_NAME.fullmatch(name) for name in names):
            raise ValueError("must be module:Class")
        return names

    def plugins(self) -> list[Plugin]:
        """The user's own classes that these settings name."""
        fusions = [Plugin("fusion", self.fusion)] if ":" in self.fusion else []
        return fusions + [Plugin("evidence", name) for name in self.evidence]


class Agreement(Schema):
    """How often one kind of copy had its original's label. Each story counts once. Cohen's kappa is the ratio."""

    gained: float  # agreement beyond chance
    possible: float  # what that would be if every copy agreed

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(gained=self.gained + other.gained, possible=self.possible + other.possible)
