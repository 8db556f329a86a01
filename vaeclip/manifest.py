"""An output folder's manifest says which job wrote it, whether that job finished, and which files are its own."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

import pydantic

from vaeclip import storage
from vaeclip.errors import VaeclipError

MANIFEST = "_manifest.json"
# A model's weights have been named after its sources of evidence since version 2. See `detector.migrations`.
MODEL_FORMAT_VERSION = 2

Files = dict[str, str | None]  # a file's name in the folder -> its checksum, if one has been recorded

_STARTS_LIKE_OURS = re.compile(rb'{\s*"kind": "\w+",\s*"format_version"')


class Schema(pydantic.BaseModel):
    """Something that an output keeps as JSON. It is checked when it is read."""

    model_config = pydantic.ConfigDict(frozen=True, defer_build=True)


class EncoderIdentity(Schema):
    name: str  # a hub name, a folder or a URL
    weights: str  # SHA-256 over the weight files
    family: str
    width: int


class Part(Schema):
    """One Parquet file of an output."""

    name: str
    rows: int


class StorePart(Part):
    status: dict[str, int]  # how many of its posts have each
    labelled: int
    precision: str = ""
    node: str | None = None  # Ray's id of the machine that encoded it


class DerivedPart(Part):
    """A part that was computed from one part of a store, and has the same rows."""

    source: str | None = None  # the checksum of the store's part, and a digest of any other input


class ScoresPart(DerivedPart):
    status: dict[str, int]
    predictions: dict[str, int]


class MatchesPart(DerivedPart):
    """Unlike other derived parts, it has up to five rows for each post of the store's part."""

    confirmed: dict[str, int]  # by kind, how many posts have such a confirmed match as their best
    unchecked: int  # posts with a candidate that could not be confirmed, because a picture could not be read


class Manifest(Schema):
    """What every output's manifest has. An unfinished output has nothing more. The writer fills these in."""

    kind: str
    format_version: int = 1
    job: dict[str, Any] = {}  # all that tells this job from another of its kind
    complete: bool = False
    files: Files | None = None  # releases before 0.3.0 kept no list
    publishing: dict[str, Literal["move", "remove"]] | None = None  # the steps that remain, by file
    sheets: dict[str, str] | None = None  # the checksums of spreadsheets for people, as they were written
    versions: str | None = None  # in an object store, a digest of the files' ETags

    def save(self, folder: str) -> None:
        storage.write_json(f"{folder}/{MANIFEST}", self.model_dump(exclude_none=True))


class PartsManifest(Manifest):
    parts: Sequence[Part]


class StoreManifest(PartsManifest):
    kind: str = "store"
    root: str  # the corpus's folder, which image references are relative to
    image_roots: list[str] | None = None  # releases before 0.3.0 read images from anywhere
    encoder: EncoderIdentity
    precision: list[str]
    preprocessing: dict[str, Any]
    carried: list[str]  # the corpus's other columns
    headers: dict[str, list[str]] = {}  # what the corpus calls its columns of ids and of labels
    text_encoder: str | None = None  # its name, or "none". Releases before 0.5.0 had no such encoder.
    parts: list[StorePart]


class ColumnGroupManifest(PartsManifest):
    kind: str = "columns"
    encoder: EncoderIdentity | None = None
    parts: list[DerivedPart]


class ScoresManifest(PartsManifest):
    kind: str = "scores"
    parts: list[ScoresPart]


class MatchesManifest(PartsManifest):
    kind: str = "matches"
    known: str  # a digest of the known items
    parts: list[MatchesPart]


class ModelManifest(Manifest):
    kind: str = "model"
    id: str  # a digest of the weights and the job
    encoder: EncoderIdentity


class EncoderManifest(Manifest):
    kind: str = "encoder"
    history: list[dict[str, Any]]  # each epoch's figures
    started_from: EncoderIdentity


def kind_of(schema: type[Manifest]) -> str:
    return schema.model_fields["kind"].default


def format_version_of(kind: str) -> int:
    """The version that this release writes, and the newest that it reads."""
    return MODEL_FORMAT_VERSION if kind == "model" else 1


_SCHEMAS = {
    kind_of(schema): schema
    for schema in (StoreManifest, ColumnGroupManifest, ScoresManifest, MatchesManifest, ModelManifest, EncoderManifest)
}


def read_manifest(url: str) -> Manifest | None:
    """The manifest of a folder, or None if it has none or another program wrote it."""
    try:
        content = storage.read(f"{url}/{MANIFEST}")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        if _STARTS_LIKE_OURS.match(content):
            raise _damaged(url, error) from None
        return None
    if not isinstance(fields, dict) or not {"kind", "format_version"} <= fields.keys():
        return None
    manifest = _parse(url, fields)
    _refuse_names_outside(url, manifest)
    return manifest


def _parse(url: str, fields: dict[str, Any]) -> Manifest:
    kind, version = str(fields["kind"]), fields["format_version"]
    if isinstance(version, int) and version > format_version_of(kind):
        raise VaeclipError(f"{url} has format version {version}. Upgrade vaeclip to open it.")
    is_whole = fields.get("complete") or "publishing" in fields
    schema = _SCHEMAS.get(kind, Manifest) if is_whole else Manifest
    try:
        return schema.model_validate(fields)
    except pydantic.ValidationError as error:
        raise _damaged(url, describe_mismatch(error)) from None


def describe_mismatch(error: pydantic.ValidationError) -> str:
    """The first way in which some JSON differs from its schema."""
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"


def _damaged(url: str, cause: object) -> VaeclipError:
    return VaeclipError(
        f"{url}/{MANIFEST} is damaged ({cause}), so nothing says which files there are vaeclip's. "
        "Restore it from a copy, or write the output again into another folder."
    )


def _refuse_names_outside(url: str, manifest: Manifest) -> None:
    """An output may come from anyone, and its manifest must not make a job read or delete files elsewhere."""
    names = [*(manifest.files or ()), *(manifest.sheets or ()), *(manifest.publishing or ())]
    if isinstance(manifest, PartsManifest):
        names += [part.name for part in manifest.parts]
    for name in names:
        if {"", ".", ".."}.intersection(name.split("/")):
            raise VaeclipError(f"{url}/{MANIFEST} lists {name!r}, which is not in that folder. Do not trust it.")
