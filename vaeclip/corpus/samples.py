"""Posts kept as files that share a stem (x.jpg, x.txt, x.json, x.cls), in a folder or a WebDataset tar."""

import gzip
import json
import posixpath
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from vaeclip import storage
from vaeclip.corpus.images import is_image_name
from vaeclip.corpus.json_tables import parse_json
from vaeclip.corpus.rows import MAX_ROW_CHARACTERS, FoundImage, Rows, Source, too_long
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import VaeclipError

_SIDECARS = (".txt", ".json", ".cls")
Member = tuple[str, str, FoundImage | bytes]  # the post's id, the file's name, and its image or content


def read_tar(source: Source, settings: CorpusSettings) -> Rows:
    def members() -> Iterator[Member]:
        stamp = storage.current_stamp(source.url) or ""
        with storage.stream(source.url, unzip=True) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                folder, name = posixpath.split(member.name.removeprefix("./"))
                if not member.isfile() or name.startswith("."):
                    continue
                stem = posixpath.join(folder, name.partition(".")[0])
                if is_image_name(name):
                    yield stem, name, FoundImage(f"{source.name}::bytes:{member.offset_data}:{member.size}", stamp)
                elif name.lower().endswith(_SIDECARS) and (content := tar.extractfile(member)):
                    yield stem, name, content.read(MAX_ROW_CHARACTERS + 1)
            # tarfile takes a file cut between two members for a whole one.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end marker")

    try:
        return _posts(members(), source, settings)
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise VaeclipError(f"{source.url} is damaged or cut short ({error}). Copy it again.") from None


def read_sample_folder(source: Source, settings: CorpusSettings) -> Rows:
    def members() -> Iterator[Member]:
        files = {name: entry for name, entry in storage.visible(source.url).items() if entry["type"] != "directory"}
        sidecars = [name for name in files if name.lower().endswith(_SIDECARS)]
        for name in sidecars:
            if files[name]["size"] > MAX_ROW_CHARACTERS:
                raise too_long(f"{source.url}/{name}")
        contents = storage.map_urls(storage.read, [f"{source.url}/{name}" for name in sidecars])
        for name, entry in files.items():
            stem = source.name + posixpath.splitext(name)[0]
            if is_image_name(name):
                yield stem, name, FoundImage(source.name + name, storage.stamp(entry))
            elif name.lower().endswith(_SIDECARS):
                yield stem, name, next(contents)

    return _posts(members(), source, settings)


def _posts(members: Iterable[Member], source: Source, settings: CorpusSettings) -> Rows:
    posts: dict[str, dict[str, Any]] = {}
    for stem, name, content in members:
        post = posts.setdefault(stem, {"id": stem, "image": []})
        if isinstance(content, FoundImage):
            post["image"].append(content)
            continue
        if len(content) > MAX_ROW_CHARACTERS:
            raise too_long(f"{source.url}: {name}")
        try:
            text = content.decode(settings.encoding)
            fields = parse_json(text) if name.lower().endswith(".json") else None
        except (UnicodeError, json.JSONDecodeError) as error:
            raise VaeclipError(f"{source.url}: cannot read {name} ({error}). Check it, or pass --encoding.") from None
        if isinstance(fields, dict):
            posts[stem] = fields | post | {"id": fields.get("id", stem)}
        elif fields is None:
            post["text" if name.lower().endswith(".txt") else "label"] = text
    # A file of statistics beside the samples, as img2dataset writes, is no post.
    records = [post for post in posts.values() if post["image"] or "text" in post or "caption" in post]
    return Rows(list(dict.fromkeys(column for post in records for column in post)), records, ("image",))
