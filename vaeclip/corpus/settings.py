"""How users' tables are read."""

import codecs
from typing import Any, ClassVar

import pydantic

from vaeclip.settings import Heading, Settings


class TableSettings(Settings):
    heading = Heading.CORPUS

    encoding: str = "utf-8-sig"
    """Encoding of text files, such as gb18030 or utf-16."""
    id_column: str | None = None
    """Column of post ids."""
    label_column: str | None = None
    """Column of labels."""

    @pydantic.field_validator("encoding")
    @classmethod
    def _known_codec(cls, name: str) -> str:
        """UTF-8 is read with the codec that also skips a byte-order mark."""
        try:
            codec = codecs.lookup(name).name
        except LookupError as error:
            raise ValueError(str(error)) from None
        return "utf-8-sig" if codec == "utf-8" else codec


class CorpusSettings(TableSettings):
    for_known_items: ClassVar[bool] = False

    text_column: str | None = None
    """Column of texts."""
    image_column: str | None = None
    """Column of image paths, names or bytes."""
    split_column: str | None = None
    """Column that says train, val or test."""
    group_column: str | None = None
    """Column whose equal values must stay on one side of a split."""


class LabelSettings(TableSettings):
    heading = Heading.LABELS

    labels: str | None = None
    """A table of ids and labels, joined to the store by id. Its labels win over the store's."""


class LabelColumnSettings(Settings):
    """For jobs that read a corpus too, where --id-column and --label-column describe the corpus."""

    heading = Heading.LABELS

    labels_id_column: str | None = None
    """Column of post ids in the --labels table."""
    labels_label_column: str | None = None
    """Column of labels in the --labels table."""

    def for_label_table(self) -> dict[str, Any]:
        return {"id_column": self.labels_id_column, "label_column": self.labels_label_column}


class KnownSettings(Settings):
    heading = Heading.KNOWN

    known: str | None = None
    """A corpus or a store of debunked posts, photos or claims. Posts that match one get its verdict."""
    known_id_column: str | None = None
    """Column of ids in the --known table."""
    known_text_column: str | None = None
    """Column of texts or claims in the --known table."""
    known_image_column: str | None = None
    """Column of images in the --known table."""
    known_label_column: str | None = None
    """Column of labels or ratings in the --known table."""

    def for_known_table(self) -> dict[str, Any]:
        return {f"{role}_column": getattr(self, f"known_{role}_column") for role in ("id", "text", "image", "label")}
