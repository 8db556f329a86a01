"""What a worker knows of the image files of a corpus. It is kept in a temporary database, as there may be millions."""

import functools
import os
import posixpath
import sqlite3
import stat
import unicodedata
from collections.abc import Iterable, Iterator

from vaeclip import storage
from vaeclip.corpus.images import is_image_name


class Listings:
    def __init__(self, root: str) -> None:
        self.root = root
        self.database = sqlite3.connect("", check_same_thread=False)
        self.database.execute("create table stamps (folder, name, stamp, primary key (folder, name)) without rowid")
        self.listed: set[str] = set()
        self.walked = False
        self.canonical_folder = functools.lru_cache(2**14)(storage.canonical)

    def look_up(self, url: str) -> tuple[str, str] | None:
        """A stamp that changes when the file does, and its folder once all links are followed. None if it is absent."""
        folder, _, name = url.rpartition("/")
        if storage.is_local(url):
            stamp, is_link = _local_stamp(url)
            if stamp and is_link:
                folder = posixpath.dirname(storage.canonical(url))
        else:
            self.list_folders_of([url])
            found = self.database.execute("select stamp from stamps where folder = ? and name = ?", (folder, name))
            stamp = next(found, [None])[0]
        return (stamp, self.canonical_folder(folder or "/")) if stamp else None

    def list_folders_of(self, urls: Iterable[str]) -> None:
        """In an object store, one request lists a thousand files."""
        folders = list({posixpath.dirname(url) for url in urls if not storage.is_local(url)} - self.listed)
        for folder, entries in zip(folders, storage.map_urls(storage.listing, folders)):
            files = ((folder, name, storage.stamp(entry)) for name, entry in entries.items() if entry["type"] == "file")
            self.database.executemany("insert into stamps values (?, ?, ?)", files)
            self.listed.add(folder)

    def paths_named(self, file: str) -> list[str]:
        """The images under the root that have this `comparable` name, with or without their extension."""
        if not self.walked:
            self.database.execute("create table names (name, path)")
            self.database.executemany("insert into names values (?, ?)", self._names())
            self.database.execute("create index by_name on names (name, path)")
            self.walked = True
        found = self.database.execute("select path from names where name = ?", [os.fsencode(file)])
        return sorted((os.fsdecode(path) for (path,) in found), key=lambda path: (path.split("/")[:-1], path))

    def _names(self) -> Iterator[tuple[bytes, bytes]]:
        for path in filter(is_image_name, storage.walk(self.root)):
            name = comparable(path.rpartition("/")[2])
            for spelling in (name, name.rpartition(".")[0]):
                yield os.fsencode(spelling), os.fsencode(path)


def comparable(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _local_stamp(path: str) -> tuple[str | None, bool]:
    """The stamp, and whether the path may be a link. Most files are none, and cost one system call."""
    try:
        found = os.lstat(path)
        if is_link := stat.S_ISLNK(found.st_mode):
            found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None, False
    except OSError:
        if len(path) > 4000 or any(len(os.fsencode(part)) > 255 for part in path.split("/")):
            return None, False
        return storage.current_stamp(path), True  # tries again, and fails the job if the fault lasts
    return f"{found.st_size}-{found.st_mtime}" if stat.S_ISREG(found.st_mode) else None, is_link
