"""Decide which parts a store should have: have the sources staged that need reading, and check what they hold."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from vaeclip import storage
from vaeclip.corpus.claims import rejected_claims
from vaeclip.corpus.label_tables import PossibleLabels
from vaeclip.corpus.rows import Source
from vaeclip.errors import DamagedFile, VaeclipError
from vaeclip.manifest import StorePart
from vaeclip.store import removals, staging
from vaeclip.store.image_checks import image_notes, refuse_images_outside, refuse_mostly_missing
from vaeclip.store.ledger import Ledger
from vaeclip.store.parts import read_part
from vaeclip.store.removals import Removals
from vaeclip.store.resume import EarlierWork
from vaeclip.store.reuse import reusable_parts
from vaeclip.store.settings import StagingSettings
from vaeclip.store.writer import Writer, in_draft

_SAVE_SECONDS = 20


@dataclass(frozen=True)
class Plan:
    parts: dict[str, staging.Shard]  # by the part's name, in the store's order
    carried: list[str]
    removals: Removals
    notes: list[str]  # for the user, on how the corpus was read

    @property
    def headers(self) -> dict[str, list[str]]:
        """What the corpus calls its columns of ids, and those of its columns of labels that have any."""
        shards = self.parts.values()
        return {
            "id": sorted({shard.headers["id"] for shard in shards if "id" in shard.headers}),
            "label": sorted({shard.headers["label"] for shard in shards if shard.labels}),
        }


Check = Callable[[Plan], None]
# Runs a stager on each request, wherever the job chooses, and yields the results in any order.
RunStagers = Callable[[Callable[[], staging.Stager], list[staging.Request]], Iterable[staging.Staged]]


class Planner:
    """The sources of one job, as far as they have been read into shards."""

    def __init__(
        self,
        sources: list[Source],
        writer: Writer,
        earlier: EarlierWork[StorePart],
        settings: StagingSettings,
        run_stagers: RunStagers,
    ) -> None:
        self.run_stagers = run_stagers
        self.sources, self.writer, self.earlier, self.settings = sources, writer, earlier, settings
        self.by_name = {source.name: source for source in sources}
        self.folder = f"{writer.scratch}/{staging.STAGED}"
        self.ledger = Ledger(writer, earlier.intact, sources, settings)
        self.staged: dict[str, staging.Staged] = {}  # by the source's name, for those that this run has read

    def make_plan(self, suffix: str, check: Check | None) -> Plan:
        """A corpus that is empty, lacks its images or has lost many of its posts is refused."""
        several = len(self.sources) > 1
        self._stage(
            [staging.Request(s, may_be_labels=several) for s in self.sources if s.name not in self.ledger.shards]
        )
        notes = self._set_label_tables_aside()
        self._settle_claims()
        shards = sorted((shard for some in self.ledger.shards.values() for shard in some), key=lambda s: s.name)
        carried = list(dict.fromkeys(column for shard in shards for column in shard.carried))
        parts = {shard.part_name(carried, suffix): shard for shard in shards}
        logs = [staged.images for staged in self.staged.values()]
        try:
            if not shards:
                raise VaeclipError(f"{self.sources[0].url} holds no posts.")
            refuse_images_outside(logs, self.sources[0].root)
            if not self.settings.allow_missing_images:
                refuse_mostly_missing(shards, logs, self.sources[0].root)
            lost = self._count_removals(parts)
            if not self.settings.allow_removals:
                lost.refuse_if_large(self.writer.url, self.writer.moved)
            planned = Plan(parts, carried, lost, notes + image_notes(logs))
            if check:
                check(planned)
        except VaeclipError:
            storage.remove_file(self.ledger.draft)  # so that a refused job leaves nothing behind
            raise
        return planned

    def encoding_tasks(self, plan: Plan, needs_cues: bool) -> list[staging.Task]:
        """One task for each part that is not there yet. With `needs_cues`, the first also embeds the cue phrases."""
        writer, earlier = self.writer, self.earlier
        pending = {name: shard for name, shard in plan.parts.items() if name not in earlier.parts}
        reusable = reusable_parts(pending, {name: url for name, url in earlier.urls.items() if name not in plan.parts})
        if needs_cues and not pending:  # the smallest part is written again from its own embeddings, to have a task
            name = min(plan.parts, key=lambda name: plan.parts[name].work)
            pending, reusable = {name: plan.parts[name]}, {name: [name]}
        self._ensure_staged(pending.values())
        targets = writer.begin(plan.parts)
        return [
            staging.Task(
                root=self.sources[0].root,
                staged=self.folder,
                target=in_draft(writer.draft, name) if name in earlier.parts else targets[name],
                draft=writer.draft,
                shard=shard,
                part=name,
                carried=plan.carried,
                reusable={earlier.urls[part]: earlier.parts[part].checksum for part in reusable[name]},
                writes_cues=needs_cues and number == 0,
            )
            for number, (name, shard) in enumerate(pending.items())
        ]

    def _ensure_staged(self, shards: Iterable[staging.Shard]) -> None:
        """A finished store keeps no staged shards. So if one is needed, its source is read again, changed or not."""
        lacking = {shard.name for shard in shards} - staging.staged_shards(self.folder)
        names = [name for name, some in self.ledger.shards.items() if any(shard.name in lacking for shard in some)]
        self._stage([staging.Request(self.by_name[name]) for name in names])

    def _set_label_tables_aside(self) -> list[str]:
        """Of the tables that look like labels, stage those that hold posts after all. Returns notes on the rest."""
        possible = {name: staged.labels for name, staged in self.staged.items() if staged.labels}
        if possible and not self.ledger.shards:  # all look like labels, so take the least likely ones for the posts
            least = min(table.likeness for table in possible.values())
            self._stage(
                [staging.Request(self.by_name[name]) for name, table in possible.items() if table.likeness == least]
            )
            possible = {name: table for name, table in possible.items() if table.likeness > least}
        labels = [
            name for name, table in possible.items() if not table.has_other_columns or self._describes_posts(table)
        ]
        self._stage([staging.Request(self.by_name[name]) for name in possible if name not in labels])
        return [
            f"Skipped {self.by_name[name].url}: it holds labels, not posts. They are used only if given as --labels."
            for name in labels
        ]

    def _describes_posts(self, table: PossibleLabels) -> bool:
        """Whether most of its ids, or of its texts, are those of posts that have been read."""
        unseen = [set(values) for _, values in table.clues]
        for posts in self._all_posts(["id", "text"]):
            for (column, values), rest in zip(table.clues, unseen):
                rest.difference_update(posts[column].filter(pc.is_in(posts[column], pa.array(values))).to_pylist())
                if 2 * len(rest) < len(values):
                    return True
        return False

    def _all_posts(self, columns: list[str]) -> Iterator[pa.Table]:
        embedded = {staging.shard_of(part): url for part, url in self.earlier.urls.items()}
        shards = [shard for some in self.ledger.shards.values() for shard in some]
        self._ensure_staged(shard for shard in shards if shard.name not in embedded)
        for shard in shards:
            url = embedded.get(shard.name)
            yield read_part(url, columns) if url else staging.read_staged(self.folder, shard.name)

    def _settle_claims(self) -> None:
        """If several names matched one image loosely, read their tables again without those matches."""
        if any(staged.images.has_loose_claims for staged in self.staged.values()):
            tables = [name for name, staged in self.staged.items() if staged.has_claims]
            rejected = rejected_claims(tables, lambda name: storage.read(staging.claims_url(self.folder, name)))
            self._stage([staging.Request(self.by_name[name], rejected=claims) for name, claims in rejected.items()])

    def _count_removals(self, parts: dict[str, staging.Shard]) -> Removals:
        writer = self.writer
        stored = {name for name in writer.present() if name.startswith("part-")}
        replaces_another_corpus = writer.moved and self.settings.overwrite
        if stored <= parts.keys() or replaces_another_corpus:
            return Removals()
        kept = [shard for name, shard in parts.items() if name in stored]
        arriving = [shard for name, shard in parts.items() if name not in stored]
        self._ensure_staged(arriving)

        def read_if_whole(url: str) -> pa.Table | None:
            with suppress(DamagedFile):
                return read_part(url, removals.COLUMNS)
            return None

        leaving = storage.map_urls(read_if_whole, [f"{writer.url}/{name}" for name in sorted(stored - parts.keys())])
        return Removals.count(
            filter(None, leaving),
            (staging.read_staged(self.folder, shard.name) for shard in arriving),
            kept_posts=sum(shard.rows for shard in kept),
            kept_images=sum(shard.named_images - shard.missing_images for shard in kept),
            moved=writer.moved,
        )

    def _stage(self, requests: list[staging.Request]) -> None:
        if not requests:
            return
        stager = partial(staging.Stager, self.sources[0].root, list(self.by_name), self.settings, self.folder)
        due = time.monotonic() + _SAVE_SECONDS
        try:
            for staged in self.run_stagers(stager, requests):
                self.staged[staged.source] = staged
                if not staged.labels:
                    self.ledger.shards[staged.source] = staged.shards
                if time.monotonic() > due:
                    self.ledger.save()
                    due = time.monotonic() + _SAVE_SECONDS
        finally:
            self.ledger.save()
