"""Reading a finished output, with each file checked against the checksum in its manifest."""

import json
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from vaeclip import hashing, storage
from vaeclip.errors import DamagedFile, VaeclipError
from vaeclip.manifest import Manifest, kind_of, read_manifest
from vaeclip.ownership import WORK

M = TypeVar("M", bound=Manifest, covariant=True)


@dataclass(frozen=True)
class Output(Generic[M]):
    url: str
    manifest: M

    def checksum(self, name: str) -> str | None:
        """Outputs from before 0.3.0 have none."""
        return (self.manifest.files or {}).get(name)

    def read(self, name: str) -> bytes:
        return read_file(f"{self.url}/{name}", self.checksum(name))

    def read_json(self, name: str) -> Any:
        return read_json(f"{self.url}/{name}", self.checksum(name))


def open_output(url: str, schema: type[M]) -> Output[M]:
    """The finished output in a folder, which must be of the kind that `schema` describes."""
    kind, manifest = kind_of(schema), read_manifest(url)
    if isinstance(manifest, schema) and manifest.complete:
        return Output(url, manifest)
    if not storage.info(url):
        raise VaeclipError(f"{url} does not exist.")
    has_begun = manifest.kind == kind if manifest else storage.info(f"{url}/{WORK}")
    if has_begun:
        raise VaeclipError(f"{url} is unfinished. Run the command that was writing it again to continue.")
    hint = ""
    if read_manifest(f"{url}/{kind}"):
        hint = f" Did you mean {url}/{kind}?"
    elif kind == "store":
        hint = " Make one with `vaeclip embed`."
    raise VaeclipError(f"{url} is not a vaeclip {kind} folder.{hint}")


def read_file(url: str, checksum: str | None) -> bytes:
    try:
        content = storage.read(url)
    except FileNotFoundError:
        raise DamagedFile.at(url, "there is no such file") from None
    if checksum not in (None, hashing.checksum(content)):
        raise DamagedFile.at(url)
    return content


def read_json(url: str, checksum: str | None = None) -> Any:
    try:
        return json.loads(read_file(url, checksum))
    except ValueError as error:
        raise DamagedFile.at(url, error) from None
