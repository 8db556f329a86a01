"""Which column of a table holds what."""

import re
from collections.abc import Iterable

from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import VaeclipError

# Best first. Names are compared without case, spaces or punctuation.
USUAL_NAMES = {
    "id": "id postid tweetid uid newsid itemid key",
    "text": "text posttext tweettext fulltext caption captions content tweet message body cleantitle title headline "
    "txt description sentence",
    "image": "image images imagepath imagepaths imagefile imagefiles imagefilename imagename img imgpath jpg png webp "
    "photo picture filename filepath imageid imageids imageurl imageurls imgurl topimg path file url",
    "label": "label labels class veracity verdict target",
    "split": "split subset partition",
    "group": "group groupid",
}
# A table of known items is often one of fact-checks. Its `url` is the article's, and its `rating` is the label.
KNOWN_ITEM_NAMES = USUAL_NAMES | {
    "text": f"claim claimtext claimreviewed vclaim statement {USUAL_NAMES['text']}",
    "image": USUAL_NAMES["image"].removesuffix(" url"),
    "label": f"{USUAL_NAMES['label']} rating textualrating",
}
_DESCRIBING_NAMES = ("claim", "title", "headline", "subtitle")


def plain(name: str) -> str:
    """A name without its case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def known_names(settings: CorpusSettings) -> set[str]:
    """Every name that marks a row as the header."""
    named = (getattr(settings, f"{role}_column") for role in USUAL_NAMES)
    return {plain(name) for name in named if name} | set(" ".join(_usual_names(settings).values()).split())


def describing_columns(columns: list[str]) -> list[str]:
    """Those in which a fact-check states its claim in other words."""
    return [column for name in _DESCRIBING_NAMES for column in find_column(columns, name)[:1]]


def find_column(columns: Iterable[str], name: str) -> list[str]:
    """The column called `name`, else those spelt like it."""
    columns = list(columns)
    return [name] if name in columns else [column for column in columns if plain(column) == plain(name)]


def id_columns(columns: list[str], other_names: Iterable[str] = ()) -> list[str]:
    """The columns that could hold the posts' ids, best first."""
    names = [*USUAL_NAMES["id"].split(), *other_names]
    return list(dict.fromkeys(column for name in names for column in find_column(columns, name)[:1]))


def assign_roles(columns: list[str], settings: CorpusSettings, where: str) -> dict[str, str]:
    """Role -> column, for the roles that the table fills."""
    roles: dict[str, str] = {}
    for role in USUAL_NAMES:
        if named := getattr(settings, f"{role}_column"):
            if not (found := find_column(columns, named)):
                raise VaeclipError(f"{where} has no column {named!r} (--{role}-column). Its columns: {columns[:100]}.")
            roles[role] = found[0]
    all_names = known_names(settings)
    usual = [column for column in columns if plain(column) in all_names]
    for role, names in _usual_names(settings).items():
        free = [column for column in usual if column not in roles.values()]
        best_first = [column for name in names.split() for column in find_column(free, name)]
        if best_first:
            roles.setdefault(role, best_first[0])
    return roles


def _usual_names(settings: CorpusSettings) -> dict[str, str]:
    return KNOWN_ITEM_NAMES if settings.for_known_items else USUAL_NAMES
