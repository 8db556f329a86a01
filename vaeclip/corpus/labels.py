"""Class names, and which of them means real."""

import re
import unicodedata
from collections.abc import Iterable

from vaeclip.corpus.columns import plain
from vaeclip.errors import VaeclipError

MAX_CLASSES = 100
REAL_WORDS = {"real", "true", "nonrumor", "nonrumour", "genuine", "authentic", "truthful", "pristine", "notfake"}
_UNLABELLED = {"", "na", "n/a", "#n/a", "nan", "null"}  # as R, Excel, pandas and SQL export a blank
_ASKS_IF_FAKE = re.compile("fake|rumou?r|misinfo|false|mismatch|hoax", re.IGNORECASE)


def class_name(cell: str | None, column: str = "") -> str | None:
    """A label without its case, padding, final period or a spreadsheet's `.0`. Blank means unlabelled."""
    name = re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFKC", cell or "").strip().lower()).removesuffix(".")
    # Under a header such as is_fake, "true" does not mean real. As numbers, they make the user say which is.
    if name in ("true", "false") and _ASKS_IF_FAKE.search(column):
        return str(int(name == "true"))
    return None if name in _UNLABELLED else name


def order_classes(names: Iterable[str], real_label: str | None) -> list[str]:
    """The classes with the real one first."""
    classes = sorted(set(names))
    if len(classes) < 2:
        raise VaeclipError(f"Training needs two or more classes, but the labels are only {classes}.")
    if len(classes) > MAX_CLASSES:
        raise VaeclipError(f"The labels have over {MAX_CLASSES} values, such as {classes[:3]}. Check --label-column.")
    real = [name for name in classes if (name == class_name(real_label) if real_label else plain(name) in REAL_WORDS)]
    if len(real) != 1:
        cause = f"--real-label {real_label} is none" if real_label else "Cannot tell which is real"
        raise VaeclipError(f"{cause} of the labels {classes[:20]}. Name the class of real posts with --real-label.")
    return real + [name for name in classes if name != real[0]]
