"""Which outdated parts hold embeddings that a pending part can reuse."""

import bisect
from collections import defaultdict

from vaeclip import storage
from vaeclip.store.parts import read_part
from vaeclip.store.staging import Shard, post_hash


def reusable_parts(pending: dict[str, Shard], outdated: dict[str, str]) -> dict[str, list[str]]:
    """For each pending part, the outdated parts that probably hold its posts. `outdated` gives the URL of each.

    Those are the ones that hold any of its sampled posts, and the ones that began near the same row of its source.
    So posts are found again however far added or removed rows have moved them, and in a file that was renamed.
    """
    if not pending:
        return {}
    sampled = {post for shard in pending.values() for post in shard.sample_hashes}
    names = sorted(outdated)  # by source, and then by first row
    part_of_post: dict[int, str] = {}
    parts_of_source = defaultdict(list)
    for name, posts in zip(names, storage.map_urls(_post_hashes, [outdated[name] for name in names])):
        part_of_post |= dict.fromkeys(posts & sampled, name)
        parts_of_source[_source_of(name)].append(name)

    reusable = {}
    for name, shard in pending.items():
        same_source = parts_of_source[_source_of(name)]
        place = bisect.bisect(same_source, name)
        nearby = same_source[max(place - 2, 0) : place + 2]
        holding = [part_of_post[post] for post in shard.sample_hashes if post in part_of_post]
        reusable[name] = sorted({*nearby, *holding})
    return reusable


def _source_of(part: str) -> str:
    return part.split("-")[1]


def _post_hashes(url: str) -> set[int]:
    return set(map(post_hash, read_part(url, ["text", "images"]).to_pylist()))
