"""The labelled posts of a store, with labels that may have arrived after it was embedded."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from vaeclip.corpus.label_tables import ID_FLAG, read_label_tables
from vaeclip.corpus.labels import class_name
from vaeclip.corpus.settings import LabelSettings
from vaeclip.errors import VaeclipError
from vaeclip.store.label_ids import post_ids
from vaeclip.store.reader import Store


@dataclass(frozen=True)
class Labelled:
    rows: np.ndarray  # ascending positions in the store
    labels: list[str]
    from_table: np.ndarray  # for each, whether `--labels` gave its label
    headers: list[str]  # of the columns that the labels came from
    notes: list[str]
    disputed: list[tuple[int, str]]  # a row that `--labels` gives conflicting labels, once with each of them

    def class_numbers(self, classes: list[str]) -> np.ndarray:
        """Each label's position in `classes`."""
        number_of = {name: number for number, name in enumerate(classes)}
        return np.array([number_of[label] for label in self.labels], dtype=np.int64)


@dataclass(frozen=True)
class _Given:
    labels: dict[str, str]  # by the post's id
    conflicting: dict[str, set[str]]
    headers: list[str]
    notes: list[str]


def find_labelled(store: Store, settings: LabelSettings) -> Labelled:
    given = _read_labels(store, settings) if settings.labels else _Given({}, {}, [], [])
    rows, labels, from_table, disputed = [], [], [], []
    matched = Counter[str]()  # the table's ids, with the number of posts that have each
    changed = []  # ids whose label in the table differs from the store's
    start = 0
    for part in store.manifest.parts:
        if given.labels or given.conflicting or part.labelled:
            posts = store.read(part.name, ["id", "label"])
            # Stores from before 0.3.0 hold words such as "unsure" as labels.
            own_labels = map(class_name, posts["label"].to_pylist())
            for row, (name, own) in enumerate(zip(posts["id"].to_pylist(), own_labels), start):
                label = given.labels.get(name, own)
                if name in given.conflicting:
                    disputed += [(row, each) for each in sorted(given.conflicting[name])]
                if label is None or name in given.conflicting:
                    continue
                rows.append(row)
                labels.append(label)
                from_table.append(name in given.labels)
                if name in given.labels:
                    matched[name] += 1
                if own not in (None, label):
                    changed.append(name)
        start += part.rows
    if settings.labels and not matched and not disputed:
        example = next(store.scan(["id"]))["id"][0].as_py()
        raise VaeclipError(
            f"No id in {settings.labels} is in the store. The table has ids such as {list(given.labels)[:3]}, and the "
            f"store such as {example!r}. Name the right {ID_FLAG}."
        )
    findings = {
        "are unmatched: they are not in the store": [name for name in given.labels if name not in matched],
        "have conflicting labels in the table, and get none of them": sorted(given.conflicting),
        "conflict with the store's label, and take the table's": changed,
        "match several posts, and label them all": [name for name, n in matched.items() if n > 1],
    }
    notes = [*given.notes, f"Labels: {len(matched):,} ids matched."] if settings.labels else []
    notes += [
        f"Labels: {len(ids):,} ids {what} (such as {', '.join(ids[:3])})." for what, ids in findings.items() if ids
    ]
    headers = given.headers + ([] if all(from_table) else store.headers("label") or [""])
    return Labelled(np.array(rows, dtype=np.int64), labels, np.array(from_table, dtype=bool), headers, notes, disputed)


def _read_labels(store: Store, settings: LabelSettings) -> _Given:
    labels: dict[str, str] = {}
    conflicting, headers, notes = dict[str, set[str]](), list[str](), list[str]()
    for table in read_label_tables(settings, store.headers("id")):
        ids, note = post_ids(table, store, named=settings.id_column is not None)
        headers.append(table.header)
        notes += filter(None, [note])
        for name, label in zip(ids, table.labels):
            if name and labels.setdefault(name, label) != label:
                conflicting.setdefault(name, {labels[name]}).add(label)
    agreed = {name: label for name, label in labels.items() if name not in conflicting}
    return _Given(agreed, conflicting, headers, notes)
