"""An output folder's manifest says which job wrote it, whether that job finished, and which files are its own."""

import json
import posixpath
import re
from typing import Any

from vaeclip import storage
from vaeclip.errors import VaeclipError

MANIFEST = "_manifest.json"
FORMAT_VERSION = 1
WORK = "_vaeclip_work"  # the subfolder in which a job keeps its lock and all that it has not published yet
# This file is not Parquet. While it stands among parts that are being replaced, a reader fails and does not get only
# some of the posts.
BEING_REPLACED = "part-being-replaced.parquet"

Manifest = dict[str, Any]
Files = dict[str, str | None]  # a file's name in the folder -> its checksum, if one has been recorded

_OURS = re.compile(rb'{\s*"kind": "\w+",\s*"format_version"')
_PART = re.compile(r"part-\w*_[0-9a-f]{8}-\d{10}-[0-9a-f]{20,}\.(parquet|embedded)")
_SHARDED_WEIGHTS = re.compile(r"(pytorch_)?model(-\d{5}-of-\d{5}\.(safetensors|bin)|\.(safetensors|bin)\.index\.json)")
_NUMBERED_FILES = {
    "store": ("", _PART),
    "scores": ("", _PART),
    "audit": ("pairs/", _PART),
    "encoder": ("", _SHARDED_WEIGHTS),
}
TUNED_MODEL_TEST = [f"test/{name}" for name in (MANIFEST, "metrics.json", "report.html")]
# The files of each kind of output, other than its parts. An encoder's depend on its checkpoint.
FILES_OF_KIND = {
    "store": ["_cues.json", "_sources.json"],
    "scores": [],
    "model": ["model.json", "weights.safetensors", "baselines.safetensors", "posts.parquet"],
    "evaluation": ["metrics.json", "report.html"],
    "audit": ["report.html"],
    "encoder": [
        "config.json",
        "model.safetensors",
        "pytorch_model.bin",
        "preprocessor_config.json",
        "processor_config.json",
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "spiece.model",
        "vocab.json",
        "vocab.txt",
        "merges.txt",
    ],
}
SWEEP_FILES = ["sweep.json", "sweep.png", *TUNED_MODEL_TEST]


def read_manifest(url: str) -> Manifest | None:
    """The manifest of a folder, or None if it has none or another program wrote it."""
    try:
        content = storage.read(f"{url}/{MANIFEST}")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError) as error:
        if not _OURS.match(content):
            return None
        raise VaeclipError(
            f"{url}/{MANIFEST} is damaged ({error}), so nothing says which files there are vaeclip's. "
            "Restore it from a copy, or write the output again into another folder."
        ) from None
    if not isinstance(manifest, dict) or not {"kind", "format_version"} <= manifest.keys():
        return None
    if manifest["format_version"] > FORMAT_VERSION:
        raise VaeclipError(f"{url} has format version {manifest['format_version']}. Upgrade vaeclip to open it.")
    _refuse_names_outside(url, manifest)
    return manifest


def own_files(url: str, manifest: Manifest | None) -> Files:
    """The files in the folder that its job wrote or was about to write. No others may ever be deleted or replaced."""
    if manifest is None:
        return {}
    if "publishing" in manifest:
        return dict.fromkeys([*manifest["publishing"], *replacement_marks(manifest)]) | manifest["files"]
    if "files" in manifest:
        return manifest["files"]
    # Releases before 0.3.0 kept no list, but they wrote only these names.
    names = FILES_OF_KIND.get(manifest["kind"], []) + SWEEP_FILES * ("space" in manifest.get("job", {}))
    names += [part["name"] for part in manifest.get("parts", [])]
    if manifest["kind"] in _NUMBERED_FILES:
        prefix, pattern = _NUMBERED_FILES[manifest["kind"]]
        names += [prefix + name for name in storage.listing(f"{url}/{prefix}".rstrip("/")) if pattern.fullmatch(name)]
    return dict.fromkeys(names)


def replacement_marks(manifest: Manifest) -> set[str]:
    """A `BEING_REPLACED` in each folder whose Parquet parts change while this manifest is being published."""
    parts = (name for name in manifest["publishing"] if re.search(r"(^|/)part-[^/]*\.parquet$", name))
    return {posixpath.join(posixpath.dirname(name), BEING_REPLACED) for name in parts}


def _refuse_names_outside(url: str, manifest: Manifest) -> None:
    """An output may come from anyone, and its manifest must not make a job read or delete files elsewhere."""
    names = [*manifest.get("files", ()), *manifest.get("sheets", ()), *manifest.get("publishing", ())]
    for name in names + [part["name"] for part in manifest.get("parts", ())]:
        if {"", ".", ".."}.intersection(name.split("/")):
            raise VaeclipError(f"{url}/{MANIFEST} lists {name!r}, which is not in that folder. Do not trust it.")
