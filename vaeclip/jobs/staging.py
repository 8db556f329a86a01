"""The first half of `embed`: have workers read the sources that need reading, and plan the store's parts."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from vaeclip import storage
from vaeclip.corpus.rows import Source
from vaeclip.errors import VaeclipError
from vaeclip.jobs import cluster, console
from vaeclip.settings import EmbedSettings
from vaeclip.store import plan
from vaeclip.store.ledger import Ledger

Check = Callable[[list[plan.Shard]], None]
_SMALL_CORPUS_BYTES = 64 * 2**20
_SAVE_SECONDS = 20


@dataclass(frozen=True)
class Plan:
    parts: dict[str, plan.Shard]  # by the part's name, in the store's order
    carried: list[str]
    existing: set[str]  # the parts in the folder, planned or not

    @property
    def pending(self) -> list[str]:
        return [name for name in self.parts if name not in self.existing]


def plan_parts(sources: list[Source], out: str, settings: EmbedSettings, suffix: str, check: Check | None) -> Plan:
    """Every pending part's shard is staged under `out`. A corpus that is empty or lacks its images is refused."""
    ledger = Ledger(out, sources, settings)
    existing = {name for name in storage.listing(out) if name.startswith("part-")}

    def staged(unread: list[Source]) -> Plan:
        _stage(unread, ledger, settings)
        shards = sorted((shard for some in ledger.shards.values() for shard in some), key=lambda shard: shard.name)
        carried = list(dict.fromkeys(column for shard in shards for column in shard.carried))
        return Plan({shard.part_name(carried, suffix): shard for shard in shards}, carried, existing)

    found = staged([source for source in sources if source.name not in ledger.shards])
    # A finished store keeps no staged shards, so an unchanged source is read again if one of its parts must be redone.
    lacking = {found.parts[name].name for name in found.pending} - plan.staged_shards(out)
    found = staged([source for source in sources if any(shard.name in lacking for shard in ledger.shards[source.name])])

    shards = list(found.parts.values())
    try:
        if not shards:
            raise VaeclipError(f"{sources[0].url} holds no posts.")
        if not settings.allow_missing_images:
            plan.check_images_found(shards, sources[0].root)
        if check:
            check(shards)
    except VaeclipError:
        storage.remove(f"{out}/{plan.STAGED}")
        raise
    return found


def _stage(sources: list[Source], ledger: Ledger, settings: EmbedSettings) -> None:
    if not sources:
        return
    small = sum(source.size for source in sources) <= _SMALL_CORPUS_BYTES
    here = settings.workers == 0 or (small and not cluster.on_cluster())
    shared = None if here else cluster.connect(ledger.store, sources[0].url)
    pool = cluster.Pool(partial(plan.Stager, sources[0].root, settings, ledger.store), size=settings.workers)
    due = time.monotonic() + _SAVE_SECONDS
    bar = nullcontext(lambda files: None) if small else console.progress("read", len(sources), "files")
    try:
        with bar as advance:
            for name, shards in cluster.spread(sources, pool, on=shared):
                ledger.shards[name] = shards
                advance(1)
                if time.monotonic() > due:
                    ledger.save()
                    due = time.monotonic() + _SAVE_SECONDS
    finally:
        ledger.save()
