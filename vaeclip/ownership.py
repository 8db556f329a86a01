"""Which files in an output folder are vaeclip's. No others may ever be deleted or replaced."""

import posixpath
import re

from vaeclip import storage
from vaeclip.manifest import MANIFEST, Files, Manifest, PartsManifest

WORK = "_vaeclip_work"  # the subfolder in which a job keeps its lock and all that it has not published yet
# This file is not Parquet. While it stands among parts that are being replaced, a reader fails and does not get only
# some of the posts.
BEING_REPLACED = "part-being-replaced.parquet"

_PART = re.compile(r"part-\w*_[0-9a-f]{8}-\d{10}-[0-9a-f]{20,}\.(parquet|embedded)")
_SHARDED_WEIGHTS = re.compile(r"(pytorch_)?model(-\d{5}-of-\d{5}\.(safetensors|bin)|\.(safetensors|bin)\.index\.json)")
_NUMBERED_FILES = {
    "store": ("", _PART),
    "scores": ("", _PART),
    "audit": ("pairs/", _PART),
    "encoder": ("", _SHARDED_WEIGHTS),
}
KNOWN_ITEMS = "_known_items.columns"
TUNED_MODEL_TEST = [f"test/{name}" for name in (MANIFEST, "metrics.json", "report.html")]
# The files of each kind of output, other than its parts. An encoder's depend on its checkpoint.
FILES_OF_KIND = {
    "store": ["_cues.json", "_sources.json"],
    "columns": [],
    "scores": [],
    "matches": [KNOWN_ITEMS],
    "search": ["report.html"],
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


def own_files(url: str, manifest: Manifest | None) -> Files:
    """The files in the folder that its job wrote or was about to write."""
    if manifest is None:
        return {}
    if manifest.files is None:
        return dict.fromkeys(_unlisted_files(url, manifest))
    in_transit: Files = dict.fromkeys([*(manifest.publishing or ()), *replacement_marks(manifest)])
    return in_transit | manifest.files


def replacement_marks(manifest: Manifest) -> set[str]:
    """A `BEING_REPLACED` in each folder whose Parquet parts change while this manifest is being published."""
    parts = (name for name in manifest.publishing or () if re.search(r"(^|/)part-[^/]*\.parquet$", name))
    return {posixpath.join(posixpath.dirname(name), BEING_REPLACED) for name in parts}


def _unlisted_files(url: str, manifest: Manifest) -> list[str]:
    """Releases before 0.3.0 kept no list of their files, but they wrote only these names."""
    names = list(FILES_OF_KIND.get(manifest.kind, []))
    if "space" in manifest.job:
        names += SWEEP_FILES
    if isinstance(manifest, PartsManifest):
        names += [part.name for part in manifest.parts]
    if manifest.kind in _NUMBERED_FILES:
        prefix, pattern = _NUMBERED_FILES[manifest.kind]
        names += [prefix + name for name in storage.listing(f"{url}/{prefix}".rstrip("/")) if pattern.fullmatch(name)]
    return names
