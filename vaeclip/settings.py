"""Every setting, defined once for flags, `--config` files and Python keywords. Imports no torch."""

import codecs
import os
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from vaeclip.errors import VaeclipError, redact

DEFAULT_ENCODER = "google/siglip2-base-patch16-224"


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """Keywords win over the file named by `config`, which wins over the preset and the defaults."""
        given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
        given = _read_config(given.pop("config", None)) | given
        try:
            return cls(**cls.presets.get(str(given.get("preset")), {}) | given)
        except pydantic.ValidationError as error:
            faults = (
                f"--{str(fault['loc'][0]).replace('_', '-')}: "
                + ("this command has no such setting" if fault["type"] == "extra_forbidden" else fault["msg"])
                for fault in error.errors()
            )
            raise VaeclipError("; ".join(faults) + ".") from None

    def only(self, *kinds: type["Settings"]) -> dict[str, Any]:
        """The values of the settings that `kinds` define."""
        return {name: getattr(self, name) for kind in kinds for name in kind.model_fields}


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


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


class JobSettings(Settings):
    workers: int | None = Field(None, ge=0)
    """Ray workers; 0 works in this process. Left out, it follows the cluster, and a small local job skips Ray."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the work runs."""
    overwrite: bool = False
    """Replace the output of a different job."""


class TableSettings(Settings):
    encoding: str = "utf-8-sig"
    """Encoding of text files, such as gb18030 or utf-16."""
    id_column: str | None = None
    """Column of post ids."""
    label_column: str | None = None
    """Column of labels."""

    @pydantic.field_validator("encoding")
    @classmethod
    def _known_codec(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name.replace("utf-8-sig", "utf-8").replace("utf-8", "utf-8-sig")
        except LookupError as error:
            raise ValueError(str(error)) from None


class CorpusSettings(TableSettings):
    text_column: str | None = None
    """Column of texts."""
    image_column: str | None = None
    """Column of image paths, names or bytes."""
    split_column: str | None = None
    """Column that says train, val or test."""
    group_column: str | None = None
    """Column whose equal values must stay on one side of a split."""


class EmbedSettings(JobSettings, CorpusSettings):
    encoder: str = DEFAULT_ENCODER
    """A CLIP, Chinese-CLIP, SigLIP or SigLIP 2 checkpoint: a hub name, a folder or a URL."""
    precision: Literal["auto", "int8", "bf16", "fp16", "fp32"] = "auto"
    """Arithmetic of the encoder. auto is the fastest that stays faithful to fp32 on this hardware."""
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

        folders = [storage.absolute(str(folder)) for folder in _as_list(given)]
        if any(redact(folder) != folder for folder in folders):
            raise ValueError("stores record this folder, so give its credentials in the environment")
        return folders


class LabelSettings(TableSettings):
    labels: str | None = None
    """A table of ids and labels, joined to the store by id. Its labels win over the store's."""


class LabelColumnSettings(Settings):
    """For jobs that read a corpus too, where --id-column and --label-column describe the corpus."""

    labels_id_column: str | None = None
    """Column of post ids in the --labels table."""
    labels_label_column: str | None = None
    """Column of labels in the --labels table."""

    def for_label_table(self) -> dict[str, Any]:
        return {"id_column": self.labels_id_column, "label_column": self.labels_label_column}


class LoadSettings(Settings):
    allow_fusion: Annotated[list[str], pydantic.BeforeValidator(_as_list)] = []
    """A custom fusion, as module:Class, that a model may import when it is loaded."""


class SplitSettings(LabelSettings):
    real_label: str | None = None
    """The class of real posts. Needed unless the labels or their header show it, as the words real and fake do."""
    split: Literal["auto", "grouped", "random", "time"] = "auto"
    """auto keeps the corpus's own split and draws what is missing by duplicate groups; the others ignore it."""
    split_by: str | None = None
    """A column whose values each stay on one side, such as event. With --split time, the column of times."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds the split and the training."""


class MatcherSettings(Settings):
    mixture: Literal["anchored", "loss"] = "anchored"
    """anchored fixes the GMM's noisy component by random pairings; loss fits both to the per-pair loss."""
    gmm_threshold: float = Field(0.5, ge=0, le=1)
    """A pair is in the clean set if its probability of matching is at least this."""
    pair_weights: Literal["posterior", "look-ahead", "none"] = "posterior"
    """A pair's weight in the matching loss: its GMM posterior if clean, the twin's influence factor, or 1."""
    key_library: bool = False
    """Also train on each pair's nearest clean pairs."""
    matcher_epochs: int = Field(6, ge=1)
    """Most passes over the pairs."""
    matcher_batch_size: int = Field(256, ge=2)
    """Pairs in one step, over all workers."""
    matcher_learning_rate: float = Field(2e-4, gt=0)
    """Peak learning rate of the matching loss."""
    patience: int = Field(3, ge=0)
    """Stop after this many epochs without a gain on validation data, and keep the best. 0 keeps the last epoch."""


class StyleSettings(Settings):
    style: Literal["mlp", "conv", "none"] = "mlp"
    """The style VAE's layers."""
    kl_weight: float = Field(0.01, ge=0)
    """Weight of the KL term in the style VAE's loss."""
    style_epochs: int = Field(10, ge=1)
    """Most epochs for the style VAE."""


class EvidenceSettings(Settings):
    modalities: Literal["both", "image", "text"] = "both"
    """What the detector may look at."""
    folds: int = Field(5, ge=1, le=20)
    """Networks in the ensemble. Each leaves out one fold of train, on which it is then calibrated."""
    discount_repeats: bool = True
    """Count each duplicate group once, however many posts it has."""
    linear_paths: bool = True
    """Add linear paths from the embeddings and character n-grams past the network. Needs --calibrate."""


class ModelSettings(MatcherSettings, StyleSettings, EvidenceSettings):
    preset: Literal["default", "vae-clip", "robust-matching"] = "default"
    """A paper's method as published. Other settings override it."""
    matcher: bool = True
    """Train the noise-robust matcher and give the detector its output."""
    fusion: str = Field("attention", pattern=r"^(attention|mean|[\w.]+:\w+)$")
    """attention, mean, or module:Class for a subclass of vaeclip.model.fusion.Fusion."""
    similarity_weight: float = Field(1.0, ge=0)
    """Weight of the similarity loss."""
    similarity_scale: bool = True
    """Learn a scale and a bias for the cosine in the similarity loss."""
    standardise: bool = True
    """Centre and scale the embeddings ahead of the network."""
    similarity_width: int = Field(64, ge=1)
    """Width of the space that image and text share."""
    semantic_width: int = Field(64, ge=1)
    """Width of the semantic and fused vectors."""
    dropout: float = Field(0.3, ge=0, lt=1)
    """Dropout rate."""
    modality_dropout: float = Field(0.3, ge=0, lt=1)
    """Share of posts shown without their image or text, weighted so that absence says nothing of the class."""
    calibrate: bool = True
    """Fit the final probabilities on held-out posts."""
    epochs: int = Field(10, ge=1)
    """Most epochs for the fusion and the classifier."""
    batch_size: int = Field(128, ge=1)
    """Posts in one step, over all workers."""
    learning_rate: float = Field(1e-3, gt=0)
    """Adam's learning rate for the style VAE, the fusion and the classifier."""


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
_ROBUST_MATCHING = {"mixture": "loss", "gmm_threshold": 0.99, "pair_weights": "look-ahead", "key_library": True}


class TrainSettings(JobSettings, ModelSettings, SplitSettings):
    presets = {
        "vae-clip": _AS_PUBLISHED | {"matcher": False, "style": "conv", "style_epochs": 100},
        "robust-matching": _AS_PUBLISHED | _ROBUST_MATCHING | {"style": "none", "similarity_weight": 0.0},
    }


class TuneSettings(TrainSettings):
    workers: int | None = Field(None, ge=1)
    """Give each trial this many Ray Train workers. Left out, only trials on large stores get one."""
    trials: int = Field(32, ge=1)
    """Settings to try. The first is the defaults."""


class EvaluateSettings(LoadSettings, LabelSettings):
    slice_by: str | None = None
    """A column to break the metrics down by. Numbers are cut into quartiles."""
    against: str | None = None
    """Another model, to report the paired difference from."""
    overwrite: bool = False
    """Replace the output of a different job."""


class VerdictSettings(Settings):
    prevalence: float | None = Field(None, gt=0, lt=1)
    """The share of these posts that you expect not to be real. Probabilities are shifted to it."""
    threshold: float | None = Field(None, ge=0, le=1)
    """Flag a post when 1 - p(real) is at least this. Left out, the prediction is the likeliest class."""
    top: int | None = Field(None, ge=1, le=100_000)
    """Also write _review_queue.csv: this many of the most suspicious posts, one a duplicate group."""


class ScoreSettings(LoadSettings, EmbedSettings, VerdictSettings):
    encoder: str = ""
    """Where the model's encoder is now, if it has moved."""
    compare: str | None = None
    """Earlier scores, to summarise which posts changed verdict."""


class RunSettings(LabelColumnSettings, TrainSettings, EmbedSettings, EvaluateSettings, VerdictSettings):
    pass


class AuditSettings(Settings):
    overwrite: bool = False
    """Replace the output of a different job."""


class DemoSettings(Settings):
    encoder: str = DEFAULT_ENCODER
    """A CLIP, Chinese-CLIP, SigLIP or SigLIP 2 checkpoint: a hub name, a folder or a URL."""
    overwrite: bool = False
    """Replace the output of a different job."""


class FinetuneSettings(LabelColumnSettings, MatcherSettings, EmbedSettings, SplitSettings):
    presets = {"robust-matching": _ROBUST_MATCHING}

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
