"""Files by fsspec URL: retried, written atomically, and failing with a message free of credentials."""

import functools
import glob
import gzip
import io
import json
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, Concatenate, ParamSpec, TypeVar, cast
from urllib.parse import unquote

import fsspec
import tenacity

from vaeclip.errors import VaeclipError, redact
from vaeclip.hashing import checksum_of_blocks
from vaeclip.resuming_file import ResumingFile
from vaeclip.threads import map_in_order

PathLike = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")

ATTEMPTS = 4
_PARALLEL_REQUESTS = 16
_HIDDEN = (".", "~$", "__MACOSX")
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_TEMPORARY = re.compile(r"\.tmp-[0-9a-f]{32}")
_S3_CREDENTIALS = re.compile(r"s3://([^:/@]+):([^@]+)@(.*)")


def absolute(path: PathLike) -> str:
    """The form of a path that means the same in every process."""
    url = os.fspath(path).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(url)) if is_local(url) else url.rstrip("/")


def is_local(url: str) -> bool:
    return "://" not in url


def canonical(url: str) -> str:
    """The one spelling of a place: with links followed, and without credentials."""
    if is_local(url):
        return os.path.realpath(url)
    protocol, _, path = redact(url).partition("://")
    return f"{protocol}://{posixpath.normpath(path)}"


def is_within(url: str, folder: str) -> bool:
    """Whether `url` is `folder` or lies under it, going by their spelling alone."""
    return url == folder or url.startswith(folder.rstrip("/") + "/")


def file_checksum(url: str) -> str | None:
    """None if there is no such file."""
    try:
        with stream(url) as file:
            return checksum_of_blocks(iter(lambda: file.read(2**23), b""))
    except _ABSENT:
        return None


def filesystem(url: str) -> tuple[Any, str]:
    if is_local(url):
        return fsspec.filesystem("file"), url
    options: dict[str, Any] = {"use_listings_cache": False}
    if found := _S3_CREDENTIALS.fullmatch(url):
        options |= {"key": unquote(found[1]), "secret": unquote(found[2])}
        url = f"s3://{found[3]}"
    try:
        return fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise VaeclipError(f"Cannot open {url}: {error}") from None


def retried(operation: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
    """Retry a storage operation on a URL, then fail the job. A file's absence is an answer, and passes through."""
    attempts = tenacity.retry(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, Exception) and not isinstance(error, (*_ABSENT, VaeclipError))
        ),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(multiplier=0.3),
    )(operation)

    @functools.wraps(operation)
    def call(url: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return attempts(url, *args, **kwargs)
        except tenacity.RetryError as failure:
            cause = failure.last_attempt.exception()
        raise VaeclipError(
            f"Storage failed {ATTEMPTS} times on {url}: {type(cause).__name__}: {cause}. "
            "Restore access and run the same command again; finished work is kept."
        )

    return call


@retried
def read(url: str, at_most: int | None = None) -> bytes:
    fs, path = filesystem(url)
    return fs.cat_file(path, start=0, end=at_most) if at_most else fs.cat_file(path)


@contextmanager
def stream(url: str, unzip: bool = False) -> Iterator[IO[bytes]]:
    """Reading continues after a failure. With `unzip`, a file whose name ends in .gz is unzipped."""
    stamps = set()

    def open_file() -> Any:
        fs, path = filesystem(url)
        file = fs.open(path, "rb")
        stamps.add(stamp(file.details) if hasattr(file, "details") else None)
        if len(stamps) > 1:
            raise VaeclipError(f"{url} changed while it was being read. Run the same command again.")
        return file

    def retry(attempt: Callable[[], T]) -> T:
        return retried(lambda _: attempt())(url)

    with io.BufferedReader(ResumingFile(open_file, retry), 2**16) as file:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file) if unzip and url.lower().endswith(".gz") else file)


@retried
def write(url: str, content: bytes | memoryview) -> None:
    """Write so that a reader sees the whole file or none. Object stores promise that for one upload."""
    fs, path = filesystem(url)
    folder = posixpath.dirname(path)
    if fs.async_impl:
        fs.pipe_file(path, bytes(content))
        return
    try:
        fs.makedirs(folder, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise VaeclipError(f"Cannot write {url}: a part of that path is a file, not a folder.") from None
    temporary = f"{folder}/.tmp-{uuid.uuid4().hex}"
    try:
        with fs.open(temporary, "wb") as file:
            file.write(content)
            if is_local(url):
                file.flush()
                os.fsync(file.fileno())
        (os.replace if is_local(url) else fs.mv)(temporary, path)
    except BaseException:
        with suppress(OSError):
            fs.rm_file(temporary)
        raise


def is_temporary(name: str) -> bool:
    """Whether `write` made a file of this name, and was killed before it could rename it."""
    return _TEMPORARY.fullmatch(name) is not None


@retried
def move(url: str, target: str) -> None:
    """Rename a file within one file system. An object store copies it, and then removes the original."""
    fs, path = filesystem(url)
    target_path = filesystem(target)[1]
    if not fs.async_impl:
        fs.makedirs(posixpath.dirname(target_path), exist_ok=True)
    if is_local(url):
        os.replace(path, target_path)
    else:
        fs.cp_file(path, target_path)
        fs.rm_file(path)


def write_json(url: str, value: Any) -> None:
    write(url, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False).encode())


@retried
def info(url: str) -> dict[str, Any] | None:
    """fsspec's description of a file or folder, or None if there is none."""
    fs, path = filesystem(url)
    try:
        return fs.info(path)
    except _ABSENT:
        return None


@retried
def listing(url: str) -> dict[str, dict[str, Any]]:
    """What lies directly in a folder, by name. An absent folder is empty."""
    fs, path = filesystem(url)
    try:
        entries = fs.ls(path, detail=True)
    except _ABSENT:
        return {}
    own = path.rstrip("/")
    if is_local(url):  # describe what links point to
        entries = [
            fs.info(entry["name"]) if entry["islink"] and os.path.exists(entry["name"]) else entry for entry in entries
        ]
    return {posixpath.basename(name): entry for entry in entries if (name := entry["name"].rstrip("/")) != own}


def visible(url: str) -> dict[str, dict[str, Any]]:
    """A folder's listing in name order, without hidden files and the litter of Office and macOS."""
    return {name: entry for name, entry in sorted(listing(url).items()) if not name.startswith(_HIDDEN)}


def scan(url: str) -> Iterable[tuple[str, dict[str, Any]]]:
    """Like `visible`, for a folder of millions of files. A local one's entries have only a `type`, and no order."""
    if not is_local(url):
        return visible(url).items()
    try:
        entries = (entry for entry in retried(os.scandir)(url or "/") if not entry.name.startswith(_HIDDEN))
    except _ABSENT:
        return ()
    return ((entry.name, {"type": "directory" if entry.is_dir() else "file"}) for entry in entries)


def walk(url: str) -> Iterator[str]:
    """The relative path of each visible file under `url`."""
    level, links = [""], FolderLinks()
    while prefixes := level:
        level = []
        for prefix, entries in zip(prefixes, map_urls(scan, [f"{url}/{prefix}".rstrip("/") for prefix in prefixes])):
            for name, entry in entries:
                if entry["type"] != "directory":
                    yield prefix + name
                elif links.leads_somewhere_new(f"{url}/{prefix}{name}"):
                    level.append(f"{prefix}{name}/")


class FolderLinks:
    """Keeps a walk that follows symbolic links from going round in circles."""

    def __init__(self) -> None:
        self.followed: set[str] = set()

    def leads_somewhere_new(self, folder: str) -> bool:
        if not is_local(folder) or not os.path.islink(folder):
            return True
        target = os.path.realpath(folder)
        is_new = target not in self.followed and not is_within(os.path.realpath(os.path.dirname(folder)), target)
        self.followed.add(target)
        return is_new


def map_urls(operation: Callable[[str], T], urls: Sequence[str]) -> Iterator[T]:
    """The results in order. Remote ones are asked for several at a time, since each waits on the network."""
    serial = len(urls) < 2 or all(map(is_local, urls))
    return map(operation, urls) if serial else map_in_order(operation, urls, _PARALLEL_REQUESTS)


def readers_for(url: str) -> int | None:
    """How many threads should read a remote folder and compute on its files. None leaves it to the number of cores."""
    return None if is_local(url) else _PARALLEL_REQUESTS


def stamp(entry: dict[str, Any]) -> str:
    """Changes when the file that `entry` describes does."""
    version = next((entry[key] for key in ("ETag", "etag", "mtime", "last_modified") if entry.get(key)), "")
    return f"{entry['size']}-{version}"


def current_stamp(url: str) -> str | None:
    return stamp(entry) if (entry := info(url)) and entry["type"] == "file" else None


@retried
def remove_file(url: str) -> None:
    fs, path = filesystem(url)
    with suppress(*_ABSENT):
        fs.rm_file(path)


@retried
def remove_tree(url: str) -> None:
    """Remove a folder with all that is in it. This is for a job's scratch folders, never for an output itself."""
    fs, path = filesystem(url)
    if not is_local(url) and glob.has_magic(path):  # fsspec's `rm` would take it for a pattern, and match other folders
        for file in fs.find(path):
            fs.rm_file(file)
    elif fs.exists(path):
        fs.rm(path, recursive=True)


def remove_if_empty(url: str) -> None:
    """Object stores have no empty folders."""
    if is_local(url):
        with suppress(OSError):
            os.rmdir(url)
