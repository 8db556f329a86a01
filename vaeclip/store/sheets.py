"""Spreadsheets that a job leaves in its output for people, who may then write in them."""

import itertools
import posixpath

from vaeclip import hashing, storage
from vaeclip.store.writer import Writer


def save_sheet(writer: Writer, name: str, content: bytes) -> str | None:
    """Write a sheet. If the one in its place is not as a job left it, that one is renamed, and its URL returned."""
    url, checksum = f"{writer.url}/{name}", hashing.checksum(content)
    kept_as = None
    if storage.file_checksum(url) not in (None, checksum, writer.sheets.get(name)):
        stem, suffix = posixpath.splitext(url)
        numbered = (f"{stem}.edited-{number}{suffix}" for number in itertools.count(1))
        kept_as = next(free for free in numbered if not storage.info(free))
        storage.move(url, kept_as)
    storage.write(url, content)
    writer.record_sheet(name, checksum)
    return kept_as


def remove_unedited_sheets(writer: Writer) -> None:
    for name, checksum in writer.sheets.items():
        if storage.file_checksum(url := f"{writer.url}/{name}") == checksum:
            storage.remove_file(url)
