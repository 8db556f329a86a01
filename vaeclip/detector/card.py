"""A saved model's card, model.json, and opening a model without loading torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pydantic

from vaeclip.detector.settings import LoadSettings, ModelSettings
from vaeclip.errors import DamagedFile
from vaeclip.evidence.settings import Agreement
from vaeclip.manifest import EncoderIdentity, ModelManifest, Schema, describe_mismatch
from vaeclip.store.outputs import Output, open_output

CARD = "model.json"
WEIGHTS = "weights.safetensors"
POSTS = "posts.parquet"


class Objective(NamedTuple):
    """What a model is judged by on validation data."""

    name: str
    sign: int  # the figure times this is lower for better


LOG_LOSS = Objective("log_loss", 1)
RECALL_SUM = Objective("recall_sum", -1)


class ModelEncoder(EncoderIdentity):
    precision: str  # of the store that the model was trained on


class ModelCard(Schema):
    format_version: int
    vaeclip_version: str
    classes: list[str]  # the real class first
    sources: list[str] = []  # of evidence
    encoder: ModelEncoder
    settings: ModelSettings  # as they were used, which leaves out what the corpus could not train
    seed: int
    protocol: str  # how the split was made, in words
    validation: dict[str, float]
    thresholds: list[dict[str, Any]]
    agreement: dict[str, Agreement] | None = None  # by relation and label; None if the model remembers no posts
    notes: list[str]
    history: list[dict[str, Any]]  # each epoch's figures

    @property
    def is_matcher_only(self) -> bool:
        """Whether it was trained on unlabelled pairs."""
        return not self.classes

    @property
    def ranked_by(self) -> str:
        """The column of its scores that is lowest for the most suspicious posts."""
        return "similarity" if self.is_matcher_only else f"p_{self.classes[0]}"


@dataclass(frozen=True)
class SavedModel:
    """A model folder whose custom classes, if it has any, the user has allowed."""

    output: Output[ModelManifest]
    card: ModelCard

    @classmethod
    def open(cls, url: str, allowed: LoadSettings) -> "SavedModel":
        output = open_output(url, ModelManifest)
        try:
            card = ModelCard.model_validate(output.read_json(CARD))
        except pydantic.ValidationError as error:
            raise DamagedFile.at(f"{url}/{CARD}", describe_mismatch(error)) from None
        for plugin in card.settings.plugins():
            plugin.refuse_unless_allowed([*allowed.allow_fusion, *allowed.allow_evidence], url)
        return cls(output, card)

    @property
    def url(self) -> str:
        return self.output.url

    @property
    def id(self) -> str:
        return self.output.manifest.id
