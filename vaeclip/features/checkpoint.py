"""Find an encoder's files and tell its weights from any others, without importing torch."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from vaeclip import cache, hashing, storage
from vaeclip.errors import DamagedFile, VaeclipError, redact
from vaeclip.manifest import EncoderIdentity, EncoderManifest, Files, read_manifest
from vaeclip.store.outputs import open_output


class EncoderKind(NamedTuple):
    title: str
    flag: str
    families: tuple[str, ...]
    vocabularies: tuple[str, ...]  # it needs one of these files


IMAGE_TEXT = EncoderKind(
    "encoder",
    "--encoder",
    ("clip", "chinese_clip", "siglip", "siglip2"),
    ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"),
)
TEXT = EncoderKind(
    "text encoder", "--text-encoder", ("xlm-roberta", "bert", "roberta", "distilbert", "mpnet"), ("tokenizer.json",)
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = ["*.json", "*.txt", "*.model"]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub name, an absolute folder or a URL
    folder: Path
    weights: str  # SHA-256 over the weight files
    config: dict[str, Any]

    @property
    def family(self) -> str:
        return self.config["model_type"]

    @property
    def width(self) -> int:
        # The fallbacks are transformers' own, which checkpoints leave out of their files.
        if self.family in TEXT.families:
            return self.config.get("hidden_size") or self.config.get("dim", 768)
        if self.family.startswith("siglip"):
            return self.config.get("vision_config", {}).get("hidden_size", 768)
        return self.config.get("projection_dim", 512)

    @property
    def weight_files(self) -> list[Path]:
        return _weight_files(self.folder)

    @property
    def shared_folders(self) -> list[str]:
        """What every node of a cluster must see. Each fetches an encoder from the hub or a URL for itself."""
        return [self.name] if self.name.startswith("/") else []

    def preprocessing(self) -> dict[str, Any]:
        for name in ("preprocessor_config.json", "processor_config.json"):
            if (path := self.folder / name).exists():
                config = json.loads(path.read_bytes())
                return config.get("image_processor", config)
        raise VaeclipError(f"The encoder {self.name} has no preprocessor_config.json. Save its processor beside it.")

    def identity(self) -> EncoderIdentity:
        return EncoderIdentity(name=redact(self.name), weights=self.weights, family=self.family, width=self.width)


def find_checkpoint(name: str, weights: str | None = None, kind: EncoderKind = IMAGE_TEXT) -> Checkpoint:
    """Download an encoder if need be. With `weights`, refuse one whose weights are any others."""
    if not storage.is_local(name):
        folder = _copy(name)
    elif os.path.isdir(storage.absolute(name)):
        name = storage.absolute(name)
        folder = Path(name)
    elif _HUB_NAME.fullmatch(name):
        folder = _download(name, kind)
    else:
        raise VaeclipError(f"The {kind.title} {name} is neither a folder nor a hub name. Point {kind.flag} at one.")
    checksums = _recorded_checksums(str(folder))
    subject = f"The {kind.title} {name}"
    if not (folder / "config.json").exists() or not _weight_files(folder):
        raise VaeclipError(f"{subject} is not a transformers checkpoint: it lacks config.json or weights.")
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") not in kind.families:
        raise VaeclipError(f"{subject} is of type {config.get('model_type')!r}, not one of {kind.families}.")
    if not any((folder / file).exists() for file in kind.vocabularies):
        raise VaeclipError(
            f"{subject} has no tokenizer files, such as tokenizer.json, so all texts would look alike to it. "
            "Save its tokenizer beside it."
        )
    checkpoint = Checkpoint(name, folder, _hash_weights(_weight_files(folder), checksums), config)
    if weights not in (None, checkpoint.weights):
        raise VaeclipError(
            f"The {kind.title} {name} has other weights than the ones that this model or store was made with."
        )
    return checkpoint


def _recorded_checksums(folder: str) -> Files:
    """An encoder that `finetune` wrote has checksums, and is refused if it is unfinished."""
    manifest = read_manifest(folder)
    if manifest is None or manifest.kind != "encoder":
        return {}
    return open_output(folder, EncoderManifest).manifest.files or {}


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _hash_weights(files: list[Path], checksums: Files) -> str:
    """Weights that `finetune` wrote are also checked against its `checksums`, whenever they are new or have changed."""
    memo = cache.folder("weights") / hashing.digest(
        [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns, file.stat().st_ctime_ns) for file in files]
    )
    if memo.exists():
        return memo.read_text()
    total = hashlib.sha256()
    for file in files:
        if checksums.get(file.name) and checksums[file.name] != storage.file_checksum(str(file)):
            raise DamagedFile.at(str(file))
        with file.open("rb") as content:
            total.update(hashlib.file_digest(content, "sha256").digest())
    cache.remember(memo, total.hexdigest().encode())
    return total.hexdigest()


def _download(name: str, kind: EncoderKind) -> Path:
    """A hub model is fetched once. After that the hub is not contacted."""
    from huggingface_hub import snapshot_download

    memo = cache.folder("hub") / hashing.digest(name)
    if memo.exists() and _weight_files(folder := Path(memo.read_text())):
        return folder
    try:
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            folder = Path(snapshot_download(name, allow_patterns=[*_SMALL_FILES, weights]))
            if _weight_files(folder):
                break
    except Exception as error:  # the hub client raises its own errors and those of its HTTP library
        remedy = " Name a folder with --text-encoder, or pass --text-encoder none." if kind is TEXT else ""
        raise VaeclipError(
            f"The {kind.title} {name} is no folder here, and the hub did not give it: {error}{remedy}"
        ) from None
    cache.remember(memo, str(folder).encode())
    return folder


def _copy(url: str) -> Path:
    files = {name: storage.stamp(entry) for name, entry in storage.visible(url).items() if entry["type"] == "file"}
    folder = cache.folder(f"encoders/{hashing.digest(redact(url), files)}")
    with FileLock(f"{folder}.lock"):
        for name in files:
            if not (folder / name).exists():
                storage.write(str(folder / name), storage.read(f"{url}/{name}"))
    return folder
