"""MediaEval, Weibo and FakeNewsNet, in the layouts that their authors published."""

import datetime
import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from vaeclip import storage
from vaeclip.corpus.columns import assign_roles
from vaeclip.corpus.delimited import read_delimited
from vaeclip.corpus.json_tables import parse_json
from vaeclip.corpus.rows import MAX_ROW_CHARACTERS, Rows, Source, lines, text_stream, too_long
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import VaeclipError

MEDIAEVAL_FILE = re.compile(
    r"(^|/)((train|test)_posts|(dev|test)set/(posts|tweets)(_groundtruth)?|mediaeval-20\d\d-(training|test)set)\.txt$"
)
WEIBO_FILE = re.compile(r"(?:^|/)(train|test)_(rumor|nonrumor)\.txt$")
FAKENEWSNET_FILE = re.compile(r"(?:^|/)(politifact|gossipcop)_(fake|real)\.csv(\.gz)?$")
FAKENEWSNET_ARTICLE = "news content.json"

_BEIJING = datetime.timezone(datetime.timedelta(hours=8))


def read_mediaeval(source: Source, settings: CorpusSettings) -> Rows:
    """Tab-separated, with quotes as ordinary characters. The 2015 edition's `humor` counts as fake, as in its task."""
    split = "test" if any("test" in found[0] for found in MEDIAEVAL_FILE.finditer(source.name)) else "train"

    def records() -> Iterator[dict[str, Any]]:
        with text_stream(source.url, settings.encoding, newline="\n") as file:
            rows = lines(file, source.url)
            header = next(rows, "").strip().split("\t")
            roles = assign_roles(header, CorpusSettings(), source.url)
            if not {"id", "text", "image"} <= set(roles):
                raise VaeclipError(f"{source.url} lacks MediaEval's id, text or image column. Its columns: {header}.")
            for number, line in enumerate(rows, 2):
                if not line.strip():
                    continue
                cells = line.rstrip("\r\n").split("\t")
                if len(cells) != len(header):
                    raise VaeclipError(f"{source.url}, line {number}: {len(cells)} cells, not {len(header)}.")
                row = dict(zip(header, cells))
                post: dict[str, Any] = {role: row[column] for role, column in roles.items()}
                post["image"] = [name.strip() for name in post["image"].split(",")]
                yield post | {
                    "label": post.get("label", "").replace("humor", "fake"),
                    "split": split,
                    "event": re.sub(r"[AB]?(_(fake|real))?_?\d+\w?$", "", post["image"][0]),
                    "timestamp": row.get("timestamp"),
                    "username": row.get("username"),
                }

    return Rows(["id", "text", "image", "label", "split", "event", "timestamp", "username"], records())


def read_weibo(source: Source, settings: CorpusSettings) -> Rows:
    """Three lines a post: fields, image URLs and text. The file's name gives the split and the label."""
    split, kind = WEIBO_FILE.findall(source.name)[0]

    def records() -> Iterator[dict[str, Any]]:
        with text_stream(source.url, settings.encoding, newline="\n") as file:
            rows = lines(file, source.url)
            for number, line in enumerate(rows):
                if not line.strip():
                    continue
                fields = line.strip().split("|")
                if len(fields) < 9:
                    raise VaeclipError(f"{source.url}, post {number + 1}: expected 15 fields joined by '|'.")
                time = fields[4]
                if time.isdigit():
                    time = datetime.datetime.fromtimestamp(int(time) / 1000, _BEIJING).strftime("%Y-%m-%d %H:%M")
                yield {
                    "id": fields[0],
                    "image": [url for url in next(rows, "").strip().split("|") if url != "null"],
                    "text": next(rows, ""),
                    "label": "fake" if kind == "rumor" else "real",
                    "split": split,
                    "timestamp": time,
                    "username": fields[1],
                    **dict(zip(("reposts", "comments", "likes"), fields[6:9])),
                }

    columns = ["id", "text", "image", "label", "split", "timestamp", "username", "reposts", "comments", "likes"]
    return Rows(columns, records())


def read_fakenewsnet_table(source: Source, settings: CorpusSettings) -> Rows:
    site, label, _ = FAKENEWSNET_FILE.findall(source.name)[0]
    table = read_delimited(source, settings)
    added = {name: value for name, value in {"label": label, "site": site}.items() if name not in table.columns}
    return Rows([*table.columns, *added], (row | added for row in table.records))


def read_fakenewsnet_crawl(source: Source, settings: CorpusSettings) -> Rows:
    """`source` is a <site>/<fake|real> folder. An article that the crawler could not fetch is a post with nothing."""
    site, label = source.url.split("/")[-2:]

    def read_article(url: str) -> dict[str, Any]:
        if not storage.info(url):
            return {}
        with text_stream(url, settings.encoding) as file:
            if len(content := file.read(MAX_ROW_CHARACTERS + 1)) > MAX_ROW_CHARACTERS:
                raise too_long(url)
            try:
                return parse_json(content or "{}")
            except json.JSONDecodeError as error:
                raise VaeclipError(f"{url} is not valid JSON ({error}). Crawl it again.") from None

    def records() -> Iterator[dict[str, Any]]:
        names = sorted(name for name, entry in storage.scan(source.url) if entry["type"] == "directory")
        urls = [posixpath.join(source.url, name, FAKENEWSNET_ARTICLE) for name in names]
        for name, article in zip(names, storage.map_urls(read_article, urls)):
            text = "\n".join(filter(None, (article.get("title"), article.get("text"))))
            yield {"id": name, "text": text, "image": article.get("top_img"), "label": label, "site": site}

    return Rows(["id", "text", "image", "label", "site"], records())
