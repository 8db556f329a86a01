"""Class names, and which of them means real."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from vaeclip.corpus.columns import plain
from vaeclip.errors import VaeclipError

REAL = 0  # the number of the real class
NOT_REAL = -1  # stands for a debunk, which does not say which of the other classes a post is in
MAX_CLASSES = 100
FEWEST_POSTS_A_CLASS = 5
REAL_WORDS = {"real", "true", "nonrumor", "nonrumour", "genuine", "authentic", "truthful", "pristine", "notfake"}
# Fact-checkers' ratings that settle whether a claim is real. They are compared without spaces and punctuation.
_RATED_REAL = re.compile("|".join([*REAL_WORDS, "(mostly|verified)true", "correct(attribution)?", "accurate", "legit"]))
_RATED_NOT_REAL = re.compile(
    "(mostly|partly|partially)?false|fake(news)?|not(real|true)|untrue|incorrect|inaccurate|rumou?r|hoax|scam|debunked"
    "|pants(on)?fire|mis(leading|captioned|attributed|matched)|[dm]isinformation|(outof|missing|false)context"
    "|(altered|doctored|manipulated|fabricated)(photo|image|video|media|content)?"
)
_BLANK = {"", "na", "n/a", "#n/a", "nan", "null", "<na>"}  # as R, Excel, pandas and SQL export a blank
_NO_VERDICT = re.compile(
    r"[?\-–—]+|un(sure|known|certain|decided|clear|determined|labell?ed|reviewed|rated)"
    r"|not[ _-]?(sure|known|labell?ed|reviewed|rated)|no[ _-]?(verdict|label)"
    r"|(can['’]?t|cannot)[ _-]?(tell|say|decide)|(don['’]?t|do not)[ _-]?know"
    r"|idk|maybe|tbd|to[ _-]?do|pending|skip(ped)?"
)
_ASKS_IF_FAKE = re.compile("fake|rumou?r|misinfo|false|mismatch|hoax", re.IGNORECASE)

# The labels that answer a question, as (no, yes). Only the column's header can say what the question was.
_ANSWERS = (("false", "true"), ("0", "1"), ("no", "yes"))
_HEADER_ASKS_IF_REAL = re.compile("(is)?(real|true|genuine|authentic|truthful|factual)(news)?")
_HEADER_ASKS_IF_FAKE = re.compile("(is)?(fake|false|rumou?r|hoax|[dm]isinfo(rmation)?)(news)?")
_HEADER_RATES_TRUTH = re.compile("veracity|verdict|truth|truthfulness")
# Beside one of these, true and false rate a claim as a fact-checker does.
_TRUTH_RATING = re.compile("true|false|fake|rumou?r|hoax|pants|mix|unverified|unproven|misleading|miscaptioned|context")


@functools.lru_cache(1024)
def class_name(cell: str | None, column: str = "") -> str | None:
    """A label without its case, padding, final period or a spreadsheet's `.0`. None means unlabelled."""
    name = unicodedata.normalize("NFKC", cell or "").strip().lower()
    name = re.sub(r"^(-?\d+)\.0+$", r"\1", name).removesuffix(".")
    # Under a header such as is_fake, a class called "true" would read as its opposite.
    if name in ("true", "false") and _ASKS_IF_FAKE.search(column):
        return str(int(name == "true"))
    return None if name in _BLANK or _NO_VERDICT.fullmatch(name) else name


def order_classes(names: Iterable[str], real_label: str | None, headers: Collection[str] = ()) -> list[str]:
    """The classes with the real one first. `headers` are those of the columns that the labels came from."""
    classes = sorted(set(names))
    if len(classes) < 2:
        raise VaeclipError(f"Training needs two or more classes, but the labels are only {classes}.")
    if len(classes) > MAX_CLASSES:
        raise VaeclipError(f"The labels have over {MAX_CLASSES} values, such as {classes[:3]}. Check --label-column.")
    real = _named(class_name(real_label), classes) if real_label else _evidently_real(classes, headers)
    if len(real) != 1:
        cause = f"--real-label {real_label} is none" if real_label else "Cannot tell which is real"
        raise VaeclipError(f"{cause} of the labels {classes[:20]}. Name the class of real posts with --real-label.")
    return real + [name for name in classes if name != real[0]]


def class_numbers_of(labels: Iterable[str], classes: list[str]) -> dict[str, int]:
    """For labels from elsewhere than a model's training. Those that settle nothing, such as "mixture", are left out."""
    numbers = {}
    for label in labels:
        if label in classes:
            numbers[label] = classes.index(label)
        elif _RATED_REAL.fullmatch(plain(label)):
            numbers[label] = REAL
        elif _RATED_NOT_REAL.fullmatch(plain(label)):
            numbers[label] = 1 if len(classes) == 2 else NOT_REAL
    return numbers


def describe_classes(classes: list[str]) -> str:
    return f"Real class: {classes[0]}. Not real: {', '.join(classes[1:])}."


def refuse_small_classes(counts: Mapping[str, int]) -> None:
    """A class of a few posts cannot be learned. It is usually a typo, and would count as not real."""
    for name, posts in sorted(counts.items(), key=lambda item: item[1]):
        if posts < FEWEST_POSTS_A_CLASS:
            larger = [other for other in counts if counts[other] > posts]
            hint = "".join(f" Is it a typo for {other!r}?" for other in difflib.get_close_matches(name, larger, 1))
            raise VaeclipError(
                f"The class {name!r} is too small to learn: it has {posts} of the {FEWEST_POSTS_A_CLASS} posts that a "
                f"class needs.{hint} Correct those labels, leave them blank, or label more such posts."
            )


def _named(real_label: str | None, classes: list[str]) -> list[str]:
    """The class that the user named. Failing that, the one that gives the same answer, such as 1 for true."""
    if real_label in classes:
        return [name for name in classes if name == real_label]
    same_answer = next((answers for answers in zip(*_ANSWERS) if real_label in answers), ())
    return [name for name in classes if name in same_answer]


def _evidently_real(classes: list[str], headers: Collection[str]) -> list[str]:
    """The classes that could be the real one. The user is asked unless there is exactly one."""
    words = [name for name in classes if plain(name) in REAL_WORDS]
    for no, yes in _ANSWERS:
        if yes in classes and (no in classes or yes in words):
            # The labels answer a question. Either all the headers say what it was, or other labels rate truth too.
            meanings = {_real_answer(plain(header), no, yes) for header in headers}
            if len(meanings) == 1 and (real := meanings.pop()) in classes:
                return [str(real), *(name for name in words if name != yes)]
            if not any(_TRUTH_RATING.search(name) for name in classes if name not in (no, yes)):
                return []
    return words


def _real_answer(header: str, no: str, yes: str) -> str | None:
    if _HEADER_ASKS_IF_REAL.fullmatch(header) or (yes == "true" and _HEADER_RATES_TRUTH.fullmatch(header)):
        return yes
    return no if _HEADER_ASKS_IF_FAKE.fullmatch(header) else None
