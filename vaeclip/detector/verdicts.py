"""What `--labels` and `--known` tell one job of scoring. It is worked out once, and sent to every worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from vaeclip import hashing
from vaeclip.corpus.labels import class_numbers_of
from vaeclip.errors import VaeclipError
from vaeclip.features.fingerprints import load_fingerprints
from vaeclip.store.labelled import Labelled
from vaeclip.store.reader import Store

MATCHES_SUFFIX = ".matches"  # the parts are Parquet, but a reader of `SCORES/**/*.parquet` must not take them
_DEBUNKED = "debunked"


@dataclass(frozen=True, kw_only=True)
class GivenVerdicts:
    labelled: pa.Table | None = None  # the posts that `--labels` names, with the `MEMORY_COLUMNS`
    matches: str | None = None  # the folder of the store's matches with `--known`
    class_of: dict[str | None, int] = field(default_factory=dict)  # by a known item's label

    def digest(self) -> str:
        posts = self.labelled.select(["id", "key", "post", "number"]).to_pydict() if self.labelled else None
        return hashing.digest(posts, sorted(map(str, self.class_of.items())))


def load_verdicts(store: Store, labelled: Labelled, classes: list[str]) -> pa.Table:
    """One row for each label that the table gives a post. The store's own labels are no verdicts."""
    agreed = [pair for pair, is_given in zip(zip(labelled.rows, labelled.labels), labelled.from_table) if is_given]
    rows, labels = zip(*agreed, *labelled.disputed)
    class_of = class_numbers_of(set(labels), classes)
    if unknown := sorted(set(labels) - class_of.keys()):
        raise VaeclipError(f"The labels {unknown[:10]} are not among the model's classes {classes}.")
    distinct, positions = np.unique(rows, return_inverse=True)
    posts = load_fingerprints(store, distinct, ["id", "key", "wording_hash"]).take(positions)
    return posts.append_column("number", pa.array([class_of[label] for label in labels], pa.int64()))


def classes_of_known(
    counts: Mapping[str, int], has_labels: bool, classes: list[str]
) -> tuple[dict[str | None, int], str]:
    """The class that each label of the known items stands for, and the same in words. `counts` are by label."""
    if not has_labels:
        note = "The known items have no labels, so each counts as debunked."
        return {None: class_numbers_of([_DEBUNKED], classes)[_DEBUNKED]}, note
    class_of = class_numbers_of(counts, classes)
    unused = sorted(counts.keys() - class_of.keys(), key=lambda label: (-counts[label], label))
    if not class_of:
        raise VaeclipError(
            f"No label of the known items, such as {unused[:5]}, is one of the model's classes {classes} or a rating "
            "such as true or false. Name another --known-label-column, or rename the labels."
        )
    note = f"Known items: {sum(counts[label] for label in class_of):,} give a verdict."
    if unused:
        note += f" {sum(map(counts.__getitem__, unused)):,} do not, with labels such as {', '.join(unused[:5])}."
    return {**class_of}, note  # type: ignore[dict-item]
