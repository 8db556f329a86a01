"""Find the images that a corpus names. Web addresses are never fetched."""

import functools
import os
import posixpath
import re
import sqlite3
import stat
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import takewhile
from urllib.parse import unquote

from vaeclip import storage
from vaeclip.corpus.images import fetch, image_url, is_image_name
from vaeclip.corpus.rows import Located
from vaeclip.errors import redact


class ImageFinder:
    """Finds a name as a path beside its table or under the root, and else by its file name alone.

    One serves all the sources that a worker reads. Listings go into a temporary database, as they may name millions.
    """

    def __init__(self, root: str) -> None:
        self.root, self.own_prefix = root, redact(root) + "/"
        self.listings = sqlite3.connect("", check_same_thread=False)
        self.listings.execute("create table stamps (folder, name, stamp, primary key (folder, name)) without rowid")
        self.listed: set[str] = set()
        self.walked = False
        self._find = functools.lru_cache(2**14)(self._search)

    def __call__(self, names: Iterable[str], folder: str) -> dict[str, Located | None]:
        """`folder` is that of the table which names them."""
        paths = {
            name: name.replace("\\", "/").removeprefix("file://").removeprefix(self.own_prefix) for name in set(names)
        }
        if not storage.is_local(self.root):
            self._list(reference for path in paths.values() for reference in _candidates(path, folder))
        return {name: self._find(path, folder) for name, path in paths.items()}

    def _search(self, path: str, folder: str) -> Located | None:
        if "://" in path:
            return self._by_name(unquote(re.split("[?#]", path)[0]), exact_folders=False)
        for reference in _candidates(path, folder):
            if stamp := self._stamp(reference):
                return Located(reference, stamp)
        # A path from another machine says little about folders here. A relative one must match in all of them, or
        # a missing fake/1.jpg would be taken for real/1.jpg.
        return self._by_name(posixpath.normpath(path), exact_folders=not re.match("/|[A-Za-z]:/", path))

    def _stamp(self, reference: str) -> str | None:
        url = image_url(self.root, reference)
        if storage.is_local(self.root):
            return _local_stamp(url)
        self._list([reference])
        found = self.listings.execute("select stamp from stamps where folder = ? and name = ?", posixpath.split(url))
        return next(found, [None])[0]

    def _list(self, references: Iterable[str]) -> None:
        """In an object store, one request lists a thousand files."""
        urls = (image_url(self.root, reference) for reference in references if not reference.startswith("/"))
        folders = list({posixpath.dirname(url) for url in urls} - self.listed)
        for folder, entries in zip(folders, storage.each(storage.listing, folders)):
            files = ((folder, name, storage.stamp(entry)) for name, entry in entries.items() if entry["type"] == "file")
            self.listings.executemany("insert into stamps values (?, ?, ?)", files)
            self.listed.add(folder)

    def _by_name(self, name: str, exact_folders: bool) -> Located | None:
        *folders, file = _comparable(name).split("/")
        depths = {}
        for path in self._paths_named(file):
            pairs = zip(reversed(folders), reversed(_comparable(path).split("/")[:-1]))
            depths[path] = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        needed = max([*depths.values(), len(folders) if exact_folders else 0])
        found = [path for path, depth in depths.items() if depth == needed]
        # Copies of one image in several folders are common. Different files with one name are not guessed between.
        if len(found) > 1 and len({content for _, content in fetch(self.root, found[:8])}) > 1:
            return None
        return Located(found[0], stamp) if found and (stamp := self._stamp(found[0])) else None

    def _paths_named(self, file: str) -> list[str]:
        """The images under the root that have this name, with or without their extension."""
        if not self.walked:
            self.listings.execute("create table names (name, path)")
            self.listings.executemany("insert into names values (?, ?)", self._names())
            self.listings.execute("create index by_name on names (name, path)")
            self.walked = True
        found = self.listings.execute("select path from names where name = ?", [os.fsencode(file)])
        return sorted((os.fsdecode(path) for (path,) in found), key=lambda path: (path.split("/")[:-1], path))

    def _names(self) -> Iterator[tuple[bytes, bytes]]:
        for path in filter(is_image_name, storage.walk(self.root)):
            name = _comparable(path.rpartition("/")[2])
            for key in (name, name.rpartition(".")[0]):
                yield os.fsencode(key), os.fsencode(path)


def _candidates(path: str, folder: str) -> list[str]:
    """The references that a path may stand for, likeliest first."""
    bases = [] if "://" in path else [folder, ""] if folder else [""]
    return [posixpath.normpath(posixpath.join(base, path)) for base in bases]


def _comparable(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _local_stamp(path: str) -> str | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError:
        if len(path) > 4000 or any(len(os.fsencode(part)) > 255 for part in path.split("/")):
            return None
        return storage.current_stamp(path)  # tries again, and fails the job if the fault lasts
    return f"{found.st_size}-{found.st_mtime}" if stat.S_ISREG(found.st_mode) else None
