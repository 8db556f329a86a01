"""What all settings share. Each is defined once, and serves as a flag, a `--config` key and a Python keyword.

A package keeps its settings in its own `settings.py`, which imports no torch, so that `--help` stays quick.
"""

import enum
import os
from typing import Annotated, Any, ClassVar, Self

import pydantic

from vaeclip.errors import VaeclipError

DEFAULT_ENCODER = "google/siglip2-base-patch16-224"
DEFAULT_TEXT_ENCODER = "sentence-transformers/paraphrase-multilingual-mpnet-base-v2"
NO_TEXT_ENCODER = "none"


class Heading(enum.Enum):
    """The headings of `--help`, in order."""

    SEARCH = "search"
    OUTPUT = "output"
    CORPUS = "reading files"
    ENCODER = "encoder"
    LABELS = "labels and split"
    KNOWN = "known items"
    DETECTOR = "detector"
    MATCHER = "matcher (stage one)"
    STYLE = "style VAE (stage one)"
    CLASSIFIER = "fusion and classifier (stage two)"
    TRAINING = "training"
    EVALUATION = "evaluation"
    SCORES = "scores"
    PLUGINS = "your own code"
    RUNTIME = "workers and devices"


def as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


# A flag that may be given several times. As a keyword, it takes one value or a list.
Repeatable = Annotated[list[str], pydantic.BeforeValidator(as_list)]


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )
    heading: ClassVar[Heading]  # of the settings that a class adds
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """Keywords win over the file named by `config`, which wins over the preset and the defaults."""
        given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
        given = _read_config(given.pop("config", None)) | given
        preset = cls.presets.get(str(given.get("preset")), {})
        try:
            return cls(**preset | given)
        except pydantic.ValidationError as error:
            raise VaeclipError("; ".join(map(_describe_fault, error.errors())) + ".") from None

    @classmethod
    def heading_of(cls, name: str) -> Heading:
        """The heading of the class that introduced a setting. A subclass may only change its default or its help."""
        kinds = (kind for kind in reversed(cls.__mro__) if issubclass(kind, Settings))
        return next(kind.heading for kind in kinds if name in kind.model_fields)

    def only(self, *kinds: type["Settings"]) -> dict[str, Any]:
        """The values of the settings that `kinds` define."""
        return {name: getattr(self, name) for kind in kinds for name in kind.model_fields}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _describe_fault(fault: Any) -> str:
    cause = "this command has no such setting" if fault["type"] == "extra_forbidden" else fault["msg"]
    return f"{flag_of(str(fault['loc'][0]))}: {cause}"


def _read_config(path: str | None) -> dict[str, Any]:
    if path is None:
        return {}
    import yaml

    from vaeclip import storage

    try:
        values = yaml.safe_load(storage.read(storage.absolute(path))) or {}
    except (OSError, RecursionError, yaml.YAMLError) as error:
        raise VaeclipError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(values, dict):
        raise VaeclipError(f"--config {path} must be YAML or JSON that maps settings to values.")
    return {str(name).replace("-", "_"): value for name, value in values.items()}
