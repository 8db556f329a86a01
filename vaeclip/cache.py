"""This machine's cache: logs, compiled encoders and temporary files. All of it can be made again."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from vaeclip import storage
from vaeclip.errors import VaeclipError


def folder(name: str) -> Path:
    """A folder in the user's cache. Where that is read-only, as in many containers, a temporary one serves."""
    root = os.environ.get("VAECLIP_CACHE") or Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "vaeclip")
    if can_write_in(usual := Path(root, name)):
        return usual
    with suppress(OSError):
        spare = Path(tempfile.gettempdir(), f"vaeclip-{os.getuid()}")
        spare.mkdir(mode=0o700, exist_ok=True)
        # Compiled encoders are loaded from here, so a folder that another user made first will not do.
        if spare.lstat().st_uid == os.getuid():
            (spare / name).mkdir(parents=True, exist_ok=True)
            return spare / name
    raise VaeclipError(f"Cannot write to the cache {root}, nor to a temporary folder. Point VAECLIP_CACHE at a folder.")


def can_write_in(path: Path) -> bool:
    """Makes the folder if need be."""
    with suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
        return os.access(path, os.W_OK)
    return False


def remember(path: Path, content: bytes | memoryview) -> None:
    """Keep something that is slow to work out. If the disk is full, it is worked out again next time."""
    with suppress(VaeclipError):
        storage.write(str(path), content)
