"""The formats that a corpus may be in. To add one, write a function that gives its `Rows`, and list it here."""

import re
from typing import NamedTuple

from vaeclip.corpus import published
from vaeclip.corpus.delimited import read_delimited
from vaeclip.corpus.json_tables import read_json
from vaeclip.corpus.parquet import read_parquet
from vaeclip.corpus.rows import Reader
from vaeclip.corpus.samples import read_sample_folder, read_tar
from vaeclip.corpus.spreadsheets import read_workbook


class Format(NamedTuple):
    read: Reader
    file_name: re.Pattern[str] | None = None  # a folder has none, and `corpus.sources` recognises it by its content
    may_hold_labels: bool = False  # whether such a file could be a table of labels for the posts in other files


def _ending(extensions: str) -> re.Pattern[str]:
    return re.compile(rf"\.({extensions})$", re.IGNORECASE)


# The first format whose pattern matches a file's name is taken.
FORMATS = {
    "mediaeval": Format(published.read_mediaeval, published.MEDIAEVAL_FILE),
    "weibo": Format(published.read_weibo, published.WEIBO_FILE),
    "fakenewsnet-table": Format(published.read_fakenewsnet_table, published.FAKENEWSNET_FILE),
    "fakenewsnet-crawl": Format(published.read_fakenewsnet_crawl),
    "delimited": Format(read_delimited, _ending(r"(csv|tsv|tab)(\.gz)?"), may_hold_labels=True),
    "json": Format(read_json, _ending(r"(json|jsonl|ndjson)(\.gz)?"), may_hold_labels=True),
    "workbook": Format(read_workbook, _ending("xlsx|xlsm"), may_hold_labels=True),
    "parquet": Format(read_parquet, _ending("parquet|pq"), may_hold_labels=True),
    "tar": Format(read_tar, _ending(r"tar(\.gz)?")),
    "samples": Format(read_sample_folder),
}


def format_of(name: str) -> str | None:
    return next((kind for kind, each in FORMATS.items() if each.file_name and each.file_name.search(name)), None)
