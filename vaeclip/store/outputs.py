"""Every output folder has a manifest that says which job owns it, and whether that job finished."""

import fnmatch
import json
from dataclasses import dataclass
from typing import Any

from vaeclip import storage
from vaeclip.errors import VaeclipError, redact

MANIFEST = "_manifest.json"
FORMAT_VERSION = 1

# What each kind of output holds. --overwrite deletes these and nothing else.
_OWNED = {
    "store": ["part-*", "_cues.json"],
    "scores": ["part-*", "_review_queue.csv", "_changes.csv"],
    "model": [
        "model.json",
        "weights.safetensors",
        "baselines.safetensors",
        "posts.parquet",
        "sweep.png",
        "sweep.json",
        "_training",
        "test",
    ],
    "evaluation": ["metrics.json", "report.html"],
    "audit": ["pairs", "report.html"],
    "encoder": [
        "*model*.safetensors*",
        "pytorch_model*",
        "*config.json",
        "*token*",
        "vocab.*",
        "merges.txt",
        "spiece.model",
        "_training",
    ],
}


@dataclass
class Output:
    url: str
    manifest: dict[str, Any]

    @classmethod
    def claim(cls, url: str, kind: str, job: dict[str, Any], overwrite: bool) -> "Output":
        """The folder for a job: as it stands if the same job wrote it, else empty. Nothing is written yet."""
        job = json.loads(redact(json.dumps(job)))
        entry = storage.info(url)
        if entry and entry["type"] != "directory":
            raise VaeclipError(f"{url} is a file. --out names a folder.")
        found = read_manifest(url)
        if found and found["kind"] == kind and found["job"] == job:
            return cls(url, found)
        if found and found["kind"] != kind:
            raise VaeclipError(f"{url} holds another kind of output ({found['kind']}). Choose another --out.")
        names = [name for name in storage.listing(url) if not name.startswith(".")]
        owned = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in _OWNED[kind])]
        if kind in ("store", "scores") and (foreign := [n for n in names if n not in owned and n[0] != "_"]):
            raise VaeclipError(f"{url} holds other files, such as {foreign[0]}. Choose an empty folder for --out.")
        if owned and not overwrite:
            differing = [name for name in job if found and found["job"].get(name) != job[name]]
            cause = f"a different job (it differs in: {', '.join(differing)})" if found else f"{owned[0]} already"
            raise VaeclipError(f"{url} holds {cause}. Choose another --out, or pass --overwrite to replace it.")
        if found:
            cls(url, found).save(complete=False)
        for name in owned:
            storage.remove(f"{url}/{name}")
        return cls(url, {"kind": kind, "format_version": FORMAT_VERSION, "job": job, "complete": False})

    @classmethod
    def open(cls, url: str, kind: str) -> "Output":
        """A finished output."""
        found = read_manifest(url)
        if found is None or found["kind"] != kind:
            if not storage.info(url):
                raise VaeclipError(f"{url} does not exist.")
            hint = f" Did you mean {url}/{kind}?" if read_manifest(f"{url}/{kind}") else ""
            hint = hint or (" Make one with `vaeclip embed`." if kind == "store" else "")
            raise VaeclipError(f"{url} is not a vaeclip {kind} folder.{hint}")
        if not found["complete"]:
            raise VaeclipError(f"{url} is unfinished. Run the command that was writing it again to continue.")
        return cls(url, found)

    @property
    def complete(self) -> bool:
        return self.manifest["complete"]

    def save(self, *, complete: bool, **fields: Any) -> None:
        self.manifest |= fields | {"complete": complete}
        storage.write_json(f"{self.url}/{MANIFEST}", self.manifest)

    def finish(self, **fields: Any) -> None:
        """Clear away scratch files and the parts that the plan no longer has, then mark the output complete."""
        planned = {part["name"] for part in (self.manifest | fields).get("parts", [])}
        names = storage.listing(self.url)
        if lost := sorted(planned - names.keys()):
            raise VaeclipError(f"{self.url}/{lost[0]} went while the job ran. Run the same command again.")
        for name in names:
            if name.startswith((".tmp-", "_posts", "_training")) or (name.startswith("part-") and name not in planned):
                storage.remove(f"{self.url}/{name}")
        self.save(complete=True, **fields)


def read_manifest(url: str) -> dict[str, Any] | None:
    try:
        manifest = json.loads(storage.read(f"{url}/{MANIFEST}"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise VaeclipError(f"{url}/{MANIFEST} is damaged: {error}") from None
    if not isinstance(manifest, dict) or "format_version" not in manifest:
        return None
    if manifest["format_version"] > FORMAT_VERSION:
        raise VaeclipError(f"{url} has format version {manifest['format_version']}. Upgrade vaeclip to open it.")
    return manifest
