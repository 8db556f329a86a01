"""The labelled posts of a store, with labels that may have arrived after it was embedded."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from vaeclip import storage
from vaeclip.corpus.labels import class_name
from vaeclip.corpus.posts import clean_text, open_source
from vaeclip.corpus.rows import cell_text
from vaeclip.corpus.sources import find_sources
from vaeclip.errors import VaeclipError
from vaeclip.settings import CorpusSettings, LabelSettings, TableSettings
from vaeclip.store.parts import Store, read_part


@dataclass(frozen=True)
class Labelled:
    rows: np.ndarray  # ascending positions in the store
    labels: list[str]
    notes: list[str]


def find_labelled(store: Store, settings: LabelSettings) -> Labelled:
    given, conflicting = _read_labels(settings) if settings.labels else ({}, set())
    rows, labels, matched, changed, start = [], [], Counter[str](), [], 0
    for part in store.manifest["parts"]:
        if given or part["labelled"]:
            posts = read_part(f"{store.url}/{part['name']}", ["id", "label"])
            for row, (name, own) in enumerate(zip(posts["id"].to_pylist(), posts["label"].to_pylist()), start):
                label = given.get(name, own)
                if label is None or name in conflicting:
                    continue
                rows.append(row)
                labels.append(label)
                if name in given:
                    matched[name] += 1
                if own not in (None, label):
                    changed.append(name)
        start += part["rows"]
    if settings.labels and not matched:
        example = next(store.scan(["id"]))["id"][0].as_py()
        raise VaeclipError(
            f"No id in {settings.labels} is in the store. The table has ids such as {list(given)[:3]}, and the store "
            f"such as {example!r}. Name the right --id-column."
        )
    findings = {
        "are unmatched: they are not in the store": [name for name in given if name not in matched],
        "have conflicting labels in the table, and are left out": sorted(conflicting),
        "conflict with the store's label, and take the table's": changed,
        "match several posts, and label them all": [name for name, n in matched.items() if n > 1],
    }
    notes = [f"Labels: {len(matched):,} ids matched."] if settings.labels else []
    notes += [
        f"Labels: {len(ids):,} ids {what} (such as {', '.join(ids[:3])})." for what, ids in findings.items() if ids
    ]
    return Labelled(np.array(rows, dtype=np.int64), labels, notes)


def _read_labels(settings: LabelSettings) -> tuple[dict[str, str], set[str]]:
    labels: dict[str, str] = {}
    conflicting = set()
    for source in find_sources(storage.absolute(settings.labels or "")):
        rows, roles = open_source(source, CorpusSettings(**settings.only(TableSettings)))
        if not {"id", "label"} <= set(roles):
            raise VaeclipError(
                f"{source.url} needs a column of ids and one of labels, but has {rows.columns[:30]}. "
                "Name them with --id-column and --label-column."
            )
        for row in rows.records:
            name = clean_text(cell_text(row.get(roles["id"])))
            label = class_name(cell_text(row.get(roles["label"])), roles["label"])
            if name and label and labels.setdefault(name, label) != label:
                conflicting.add(name)
    return {name: label for name, label in labels.items() if name not in conflicting}, conflicting
