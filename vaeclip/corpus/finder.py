"""Find the images that a corpus names. Web addresses are never fetched, and files outside the corpus never read."""

import functools
import posixpath
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, NamedTuple
from urllib.parse import unquote

from vaeclip import storage
from vaeclip.corpus.claims import CERTAIN, Claim
from vaeclip.corpus.images import fetch, image_url, is_image_name, is_inside
from vaeclip.corpus.listings import Listings, comparable
from vaeclip.corpus.rows import FoundImage
from vaeclip.errors import redact

_ABSOLUTE = re.compile("/|[A-Za-z]:/")
_IMAGE_FORMAT_IN_QUERY = re.compile(r"[?&](format|fm)=(jpe?g|png|webp|gif)\b")  # as in Twitter's addresses


class Match(NamedTuple):
    how: Literal["exact", "loose", "ambiguous", "outside", "missing"]
    image: FoundImage | None = None
    claim: Claim | None = None
    outside: str = ""  # the folder of an image that may not be read


@dataclass
class ImageLog:
    """How the names of one table were matched."""

    counts: Counter[str] = field(default_factory=Counter)  # by `Match.how`
    examples: dict[str, str] = field(default_factory=dict)
    claims: array = field(default_factory=lambda: array("q"))
    has_loose_claims: bool = False
    outside: list[str] = field(default_factory=list)  # a few folders that hold all the images that may not be read

    def add(self, name: str, match: Match) -> None:
        self.counts[match.how] += 1
        if match.how not in self.examples:
            self.examples[match.how] = redact(name) + (f" as {match.image.reference}" if match.image else "")
        if match.claim:
            self.claims.extend(match.claim)
            self.has_loose_claims |= match.claim.rank < CERTAIN
        if match.outside:
            self.outside = common_folders([*self.outside, match.outside])


class ImageFinder:
    """Finds a name as a path beside its table, under the root or under an image root, and else by its file name.

    One serves all the sources that a worker reads. `sources` are the names of all the corpus's sources.
    """

    def __init__(self, root: str, image_roots: Sequence[str] = (), sources: Collection[str] = ()) -> None:
        self.root, self.image_roots, self.listings = root, list(image_roots), Listings(root)
        self.own_prefix = redact(root) + "/"
        self.readable = [storage.canonical(folder or "/") for folder in (root, *image_roots)]
        self.table_folders = {folder for name in sources for folder in comparable(name).split("/")[:-1]}
        self.table_stems = {_stem(name) for name in sources}
        self.root_has_tables = any("/" not in name for name in sources)
        self._match = functools.lru_cache(2**14)(self._search)
        self._may_read = functools.lru_cache(2**14)(self._is_readable)

    def prepare(self, names: Iterable[str], table: str) -> None:
        """List the remote folders that these names lead to, several at a time."""
        if not all(map(storage.is_local, self.readable)):
            references = (reference for name in names for reference in self._candidates(_as_path(name), table))
            self.listings.list_folders_of(image_url(self.root, reference) for reference in references)

    def match(self, image: str | FoundImage, table: str) -> Match:
        """An image that a reader has found itself needs only a check that no link leads it out of the corpus."""
        if isinstance(image, str):
            return self._match(image, table)
        if storage.is_local(self.root) and not is_inside(image.reference):
            return self._at(image.reference, table, "exact", None) or Match("missing")
        return Match("exact", image)

    def _candidates(self, path: str, table: str) -> Iterator[str]:
        """The references that a path may stand for as it is written, likeliest first."""
        if path.startswith(self.own_prefix):
            yield posixpath.normpath(path.removeprefix(self.own_prefix))
        elif "://" in path:
            if any(storage.is_within(path, folder) for folder in self.image_roots):
                yield path
        elif path.startswith("/"):
            if any(map(storage.is_local, self.readable)):  # a corpus in an object store means no file here by it
                yield posixpath.normpath(path)
        else:
            if "/" in table:
                yield posixpath.normpath(f"{table.rpartition('/')[0]}/{path}")
            yield posixpath.normpath(path)
            yield from (image_url(folder, posixpath.normpath(path)) for folder in self.image_roots)

    def _search(self, name: str, table: str) -> Match:
        path = _as_path(name)
        for reference in self._candidates(path, table):
            if match := self._at(reference, table, "exact", self._exact_claim(reference, path, table)):
                return match
        return self._by_name(path.removeprefix(self.own_prefix), table)

    def _exact_claim(self, reference: str, path: str, table: str) -> Claim:
        """A table in a subfolder that falls back on the root yields to a table at the root that names the same file."""
        fell_back = "/" in table and reference == posixpath.normpath(path) and not reference.startswith("/")
        if fell_back and self.root_has_tables and comparable(reference).partition("/")[0] not in self.table_folders:
            return Claim.of(reference, path, CERTAIN - 1)
        return Claim.of(reference)

    def _by_name(self, path: str, table: str) -> Match:
        is_foreign = "://" in path or _ABSOLUTE.match(path) is not None  # from the web, or from another machine
        name = unquote(re.split("[?#]", path)[0]) if "://" in path else posixpath.normpath(path)
        if is_foreign and not is_image_name(name) and not _IMAGE_FORMAT_IN_QUERY.search(path):
            return Match("missing")  # the address of a page, such as .../status/7, is not 7.png
        *folders, file = comparable(name).split("/")
        namesakes = self.listings.paths_named(file)
        depths = {found: _shared_folders(folders, found) for found in namesakes}
        # A foreign path says little about folders here. A relative one must match in all of them, or a missing
        # fake/1.jpg would be taken for real/1.jpg.
        fitting = [found for found in namesakes if is_foreign or depths[found] == len(folders)]
        if not fitting:
            return Match("missing")

        # What lies in another table's folder is that table's: day2/posts.csv does not get day1/images/1.png.
        spelt = {*folders, *comparable(table).split("/")[:-1], _stem(table)}
        fitting = [found for found in fitting if not (_folders(found) - spelt) & self.table_folders]
        depth = max((depths[found] for found in fitting), default=0)
        best = [found for found in fitting if depths[found] == depth]
        # Copies of one image in several folders are common. Different files with one name are not guessed between.
        if not best or (len(best) > 1 and not self._are_copies(best)):
            return Match("ambiguous")

        reference = best[0]
        if (_folders(reference) - spelt) & self.table_stems:  # val.csv may use train/1.png unless train.csv does too
            claim = Claim.of(reference, f"{table} {path}", -1)
        elif not is_foreign and _is_below_and_spelt_alike(reference, name, table):
            claim = Claim.of(reference)
        else:
            claim = Claim.of(reference, path.removeprefix("https:").removeprefix("http:"), depth)
        return self._at(reference, table, "loose", claim) or Match("missing")

    def _are_copies(self, references: list[str]) -> bool:
        contents = (content for _, content in fetch(self.root, references))
        first = next(contents)
        return all(content == first for content in contents)

    def _at(self, reference: str, table: str, how: Literal["exact", "loose"], claim: Claim | None) -> Match | None:
        """The match with a file, or None if there is no such file."""
        found = None if is_inside(reference) else self.listings.look_up(image_url(self.root, reference))
        if found is None:
            return None
        stamp, folder = found
        if not self._may_read(folder, table):
            return Match("outside", outside=folder)
        return Match(how, FoundImage(reference, stamp), claim)

    def _is_readable(self, folder: str, table: str) -> bool:
        """A table may come from anyone. It must not pull other pictures on this machine into reports."""
        # A corpus may be put together from links to folders. What lies beside a table there is still its own.
        beside_table = storage.canonical(posixpath.dirname(f"{self.root}/{table}"))
        return any(storage.is_within(folder, readable) for readable in (*self.readable, beside_table))


@dataclass
class TableImages:
    """Finds the images of one source, and keeps a log of how. `rejected` are its claims that do not stand."""

    finder: ImageFinder
    table: str
    rejected: Collection[Claim] = ()
    log: ImageLog = field(default_factory=ImageLog)

    def __call__(self, posts: list[list[str | FoundImage]]) -> list[list[str | FoundImage]]:
        """Each post's images, where one that was not found stays a name."""
        self.finder.prepare((image for images in posts for image in images if isinstance(image, str)), self.table)
        return [list(map(self._find, images)) for images in posts]

    def _find(self, image: str | FoundImage) -> str | FoundImage:
        match = self.finder.match(image, self.table)
        if match.claim in self.rejected:
            match = Match("ambiguous")
        name = image if isinstance(image, str) else image.reference
        self.log.add(name, match)
        return match.image or name


def common_folders(folders: Iterable[str]) -> list[str]:
    """A few folders that together hold all of `folders`. None is widened to a whole disk or to all of /home."""
    by_top: dict[tuple[str, ...], list[str]] = {}
    for folder in folders:
        parts = folder.split("/")
        top = tuple(parts[:3])
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(by_top.get(top, parts), parts))
        by_top[top] = [part for part, _ in shared]
    return sorted("/".join(parts) for parts in by_top.values())


def _as_path(name: str) -> str:
    return name.replace("\\", "/").removeprefix("file://")


def _stem(table: str) -> str:
    return comparable(posixpath.basename(table)).partition(".")[0]


def _folders(reference: str) -> set[str]:
    return set(comparable(reference).split("/")[:-1])


def _shared_folders(folders: list[str], reference: str) -> int:
    """How many folders the two paths have in common, counted back from the file."""
    pairs = zip(reversed(folders), reversed(comparable(reference).split("/")[:-1]))
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _is_below_and_spelt_alike(reference: str, name: str, table: str) -> bool:
    """Whether a table has only shortened the path of one of its own files, by leading folders or the extension."""
    is_below = reference.startswith(table[: table.rfind("/") + 1])
    return is_below and any(f"/{path}".endswith(f"/{name}") for path in (reference, reference.rpartition(".")[0]))
