"""Tables of labels, which say something about posts that are kept elsewhere."""

import itertools
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from vaeclip import storage
from vaeclip.corpus.columns import USUAL_NAMES, assign_roles, find_column, id_columns, plain
from vaeclip.corpus.formats import FORMATS
from vaeclip.corpus.labels import class_name
from vaeclip.corpus.posts import clean_text, open_rows, refuse_deep_nesting
from vaeclip.corpus.rows import Rows, Source, cell_text
from vaeclip.corpus.settings import CorpusSettings, LabelSettings, TableSettings
from vaeclip.corpus.sources import find_sources
from vaeclip.errors import VaeclipError

ID_FLAG = "--id-column (in a job that reads a corpus too, --labels-id-column)"
_LABEL_FLAG = "--label-column (in a job that reads a corpus too, --labels-label-column)"
_SAMPLED_ROWS = 1000
_NAMED_FOR_LABELS = re.compile(r"(?<![a-z])(labels?|annotations?|verdicts?|ground.?truth)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class LabelTable:
    """The labelled rows of one file. Each list has one entry a row."""

    url: str
    header: str  # of the labels
    labels: list[str]
    ids: dict[str, list[str | None]]  # for each column that could hold the posts' ids
    texts: list[str | None] | None


def label_files(settings: LabelSettings) -> list[str]:
    """The URLs of the files that `--labels` names."""
    return [source.url for source in find_sources(storage.absolute(settings.labels))] if settings.labels else []


def read_label_tables(settings: LabelSettings, corpus_id_headers: list[str]) -> Iterator[LabelTable]:
    """The files of `--labels`. A column that is named as the corpus named its ids could hold them here too."""
    reading = CorpusSettings(**settings.only(TableSettings))
    for source in find_sources(storage.absolute(settings.labels or "")):
        rows = open_rows(source, reading)
        for named, flag in ((settings.id_column, ID_FLAG), (settings.label_column, _LABEL_FLAG)):
            if named and not find_column(rows.columns, named):
                raise VaeclipError(f"{source.url} has no column {named!r} for {flag}. It has {rows.columns[:30]}.")
        roles = assign_roles(rows.columns, reading, source.url)
        candidates = [roles["id"]] if settings.id_column else id_columns(rows.columns, corpus_id_headers)
        if not candidates or "label" not in roles:
            raise VaeclipError(
                f"{source.url} needs a column of ids and one of labels, but has {rows.columns[:30]}. "
                f"Name them with {ID_FLAG} and {_LABEL_FLAG}."
            )
        header, labels = roles["label"], []
        cells: dict[str, list[str | None]] = {column: [] for column in [*candidates, roles.get("text")] if column}
        with refuse_deep_nesting(source):
            for row in rows.records:
                if label := class_name(cell_text(row.get(header)), header):
                    labels.append(label)
                    for column, values in cells.items():
                        values.append(clean_text(cell_text(row.get(column))))
        ids = {column: cells[column] for column in candidates}
        yield LabelTable(source.url, header, labels, ids, cells.get(roles.get("text", "")))


@dataclass(frozen=True)
class PossibleLabels:
    """A table in a corpus's folder whose name or header suggests that it labels the posts of the others."""

    clues: list[tuple[str, list[str]]]  # "id" or "text", and values that the other files' posts would then have there
    has_text: bool  # or images, in a column that has been recognised
    has_other_columns: bool  # than ids and labels. Without any, it cannot hold posts.
    named_for_labels: bool

    @property
    def likeness(self) -> tuple[bool, bool]:
        """Higher for a table that is more likely to hold labels than posts."""
        return not self.has_text, self.named_for_labels

    @classmethod
    def recognise(cls, source: Source, rows: Rows, settings: CorpusSettings) -> "PossibleLabels | None":
        """None for a table that must hold posts. A column called `description` may hold only reviewers' remarks."""
        flags = {f"{role}_column": getattr(settings, f"{role}_column") for role in USUAL_NAMES}
        named = {flag: column for flag, column in flags.items() if column and find_column(rows.columns, column)}
        roles = assign_roles(rows.columns, CorpusSettings(**named), source.url)
        if not FORMATS[source.format].may_hold_labels or rows.in_file or not {"id", "label"} <= roles.keys():
            return None
        named_for_labels = _NAMED_FOR_LABELS.search(posixpath.basename(source.name)) is not None
        has_only_remarks = "text_column" not in named and plain(roles.get("text", "description")) == "description"
        if not named_for_labels and ("image" in roles or not has_only_remarks):
            return None

        # Whole posts may share ids with others by accident, so a table with images is recognised by its texts alone.
        columns = {} if "image" in roles else dict.fromkeys([roles["id"], *id_columns(rows.columns)], "id")
        columns |= {roles["text"]: "text"} if "text" in roles else {}
        with refuse_deep_nesting(source):
            sample = list(itertools.islice(rows.records, _SAMPLED_ROWS))
            values = {name: {clean_text(cell_text(row.get(name))) for row in sample} for name in columns}
        clues = [(role, sorted(filter(None, values[name]))) for name, role in columns.items()]
        return cls(
            clues=[(role, values) for role, values in clues if values],
            has_text="text" in roles or "image" in roles,
            has_other_columns=len(rows.columns) > 2,
            named_for_labels=named_for_labels,
        )
