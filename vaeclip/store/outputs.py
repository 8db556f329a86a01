"""Reading a finished output, with each file checked against the checksum in its manifest."""

import json
from dataclasses import dataclass
from typing import Any

from vaeclip import storage
from vaeclip.errors import DamagedFile, VaeclipError
from vaeclip.manifest import WORK, Manifest, read_manifest


@dataclass(frozen=True)
class Output:
    url: str
    manifest: Manifest

    @classmethod
    def open(cls, url: str, kind: str) -> "Output":
        found = read_manifest(url)
        if found is None or found["kind"] != kind:
            if not storage.info(url):
                raise VaeclipError(f"{url} does not exist.")
            hint = f" Did you mean {url}/{kind}?" if read_manifest(f"{url}/{kind}") else ""
            hint = hint or (" Make one with `vaeclip embed`." if kind == "store" else "")
            if found or not storage.info(f"{url}/{WORK}"):
                raise VaeclipError(f"{url} is not a vaeclip {kind} folder.{hint}")
        if found is None or not found["complete"]:
            raise VaeclipError(f"{url} is unfinished. Run the command that was writing it again to continue.")
        return cls(url, found)

    def checksum(self, name: str) -> str | None:
        """Outputs from before 0.3.0 have none."""
        return self.manifest.get("files", {}).get(name)

    def read(self, name: str) -> bytes:
        url = f"{self.url}/{name}"
        try:
            content = storage.read(url)
        except FileNotFoundError:
            raise DamagedFile.at(url, "there is no such file") from None
        if self.checksum(name) not in (None, storage.checksum(content)):
            raise DamagedFile.at(url)
        return content

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except ValueError as error:
            raise DamagedFile.at(f"{self.url}/{name}", error) from None
