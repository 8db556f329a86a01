"""Which outdated parts hold embeddings that a pending part can reuse."""

import bisect
from collections import defaultdict

from vaeclip import storage
from vaeclip.store.parts import read_part
from vaeclip.store.staging import Shard, mark


def reusable_parts(pending: dict[str, Shard], retired: dict[str, str]) -> dict[str, list[str]]:
    """For each pending part, the retired ones that hold its marked posts, and those that had its place in its source.

    So posts are found again however far added or removed rows have moved them, and in a file that was renamed.
    `retired` gives the URL of each.
    """
    wanted = {each for shard in pending.values() for each in shard.marks}
    names = sorted(retired) if pending else []
    holders: dict[int, str] = {}
    by_source = defaultdict(list)
    for name, marks in zip(names, storage.map_urls(_marks, [retired[name] for name in names])):
        holders |= dict.fromkeys(marks & wanted, name)
        by_source[name.split("-")[1]].append(name)  # in the order of their first rows
    found = {}
    for name, shard in pending.items():
        same_source = by_source[name.split("-")[1]]
        place = bisect.bisect(same_source, name)
        held = [holders[each] for each in shard.marks if each in holders]
        found[name] = sorted({*held, *same_source[max(place - 2, 0) : place + 2]})
    return found


def _marks(url: str) -> set[int]:
    return set(map(mark, read_part(url, ["text", "images"]).to_pylist()))
