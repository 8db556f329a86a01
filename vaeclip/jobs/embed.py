"""`vaeclip embed`: corpus -> staged shards -> parts of a store -> its column groups."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from vaeclip import storage
from vaeclip.corpus.opening import Corpus, open_corpus
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.errors import redact
from vaeclip.features.checkpoint import Checkpoint, find_checkpoint
from vaeclip.features.cues import CUES_FILE, has_cues
from vaeclip.features.sentences import find_text_encoder
from vaeclip.jobs.add_columns import add_standard_groups
from vaeclip.jobs.settings import EmbedSettings
from vaeclip.manifest import StoreManifest, StorePart
from vaeclip.runtime import console, session
from vaeclip.runtime.placement import Placement, Step, is_small, place
from vaeclip.runtime.pools import Pool, Worker, encoder_pool, map_tasks
from vaeclip.runtime.tracking import tracked
from vaeclip.settings import NO_TEXT_ENCODER
from vaeclip.store import staging
from vaeclip.store.parts import summarise_store_part
from vaeclip.store.planning import Check, Plan, Planner
from vaeclip.store.reader import Store
from vaeclip.store.resume import WrittenPart, earlier_work, files_of
from vaeclip.store.writer import Writer, writing


def embed(corpus: storage.PathLike, out: storage.PathLike, **settings: Any) -> Store:
    """Embed every post of `corpus` into the store `out`. Run again, it redoes only what is missing or changed."""
    chosen = EmbedSettings.of(settings)
    embedding = Embedding(open_corpus(corpus, chosen), find_checkpoint(chosen.encoder), chosen)
    return embedding.write_store(storage.absolute(out))


@dataclass(frozen=True)
class Embedding:
    """A corpus, and how to encode it. `run`, `score` and `finetune` begin with one too."""

    corpus: Corpus
    checkpoint: Checkpoint
    settings: EmbedSettings

    def inputs(self) -> list[str]:
        """The files and folders that it reads."""
        files = [source.url for source in self.corpus.sources]
        remote_encoder = [] if storage.is_local(self.checkpoint.name) else [self.checkpoint.name]
        return [self.corpus.url, *files, *self.settings.image_root, str(self.checkpoint.folder), *remote_encoder]

    def write_store(
        self,
        out: str,
        *,
        inside_output: bool = False,
        check: Check | None = None,
        on_start: Callable[[], None] = lambda: None,
    ) -> Store:
        """`check` sees the plan before anything is encoded, and may refuse it. `on_start` is called once it stands.

        A store `inside_output` serves only another job, in whose folder it lies. It gets no column groups, and its
        parts get a suffix that hides them from Parquet readers.
        """
        settings = self.settings
        job = {"corpus": self.corpus.url, "encoder": self.checkpoint.weights, "precision": settings.precision}
        job |= settings.only(CorpusSettings)
        text_encoder = None if inside_output else find_text_encoder(out, settings.text_encoder)
        inputs = self.inputs() + ([str(text_encoder.folder)] if text_encoder else [])
        with writing(out, "store", job, settings.overwrite, inputs) as writer, tracked("embed") as run:
            started = time.perf_counter()
            earlier = earlier_work(writer, summarise_store_part)
            planner = Planner(self.corpus.sources, writer, earlier, settings, partial(self._read_sources, out))
            plan = planner.make_plan(".embedded" if inside_output else ".parquet", check)
            for note in plan.notes:
                console.say(note)
            console.show_repairs(out, [name for name in earlier.damaged if name in plan.parts or name == CUES_FILE])
            run.log_settings({"corpus": self.corpus.url, "store": out} | settings.model_dump())

            on_start()
            parts, removals = dict(earlier.parts), plan.removals
            tasks = planner.encoding_tasks(plan, needs_cues=not has_cues(writer, earlier.intact))
            for encoded in self._encode(tasks, writer):
                parts[encoded.planned_name] = encoded.part
                removals = removals.with_more_images(encoded.images_gone)
            if not settings.allow_removals:
                removals.refuse_if_large(out, writer.moved)

            in_order = [parts[name] for name in plan.parts]
            other_files = dict.fromkeys([CUES_FILE, *planner.ledger.files()])
            manifest = self._manifest(plan, in_order, None if inside_output else _name_of(text_encoder))
            writer.publish(manifest, files_of(in_order) | other_files)
            store = Store(out) if inside_output else add_standard_groups(Store(out), text_encoder, settings)
            seconds = time.perf_counter() - started
            run.log_metrics({"embed": {"posts": store.rows, "seconds": seconds, "status": store.status_counts()}})

        done = sum(name in earlier.parts for name in plan.parts)
        kept = f", {done} of {len(plan.parts)} parts already done" if done else ""
        console.say(f"Embedded {store.rows:,} posts in {'/'.join(store.manifest.precision)}{kept}: {out}")
        if removals.posts or removals.images:
            console.say(f"Removed {removals}, which the corpus no longer has.")
        console.show_counts("Status", store.status_counts())
        return store

    def place(self, step: Step, size: float, out: str) -> Placement:
        """For a step whose workers read the corpus and load the encoder."""
        inputs = [self.corpus.sources[0].url, *self.settings.image_root, *self.checkpoint.shared_folders]
        return place(step, size, self.settings, out=out, inputs=inputs)

    def _read_sources(
        self, out: str, stager: Callable[[], staging.Stager], requests: list[staging.Request]
    ) -> Iterator[staging.Staged]:
        size = sum(request.source.size for request in requests)
        placement = self.place(Step.READ, size, out)
        with console.progress("read", len(requests), "files", hidden=is_small(Step.READ, size)) as advance:
            for staged in map_tasks(requests, Pool(stager, size=self.settings.workers), placement=placement):
                advance(1)
                yield staged

    def _encode(self, tasks: list[staging.Task], writer: Writer) -> Iterator[staging.EncodedShard]:
        if not tasks:
            return
        placement = self.place(Step.EMBED, sum(task.shard.work for task in tasks), writer.url)
        name, weights = self.checkpoint.name, self.checkpoint.weights
        embeds_texts = not self.settings.for_known_items  # matching compares texts by the text encoder alone
        encoders = encoder_pool(partial(_encoder, name, weights, self.settings.precision, embeds_texts), placement)
        # An encoder on a CPU decodes its own images, which is little beside encoding. Feeding a GPU takes many cores.
        pools = [Pool(partial(_decoder, name, weights)), encoders] if encoders.gpus else [encoders]
        with console.progress("embed", sum(task.shard.rows for task in tasks), "posts") as advance:
            for encoded in map_tasks(tasks, *pools, placement=placement):
                writer.lock.check_cheaply()
                advance(encoded.part.entry.rows)
                yield encoded

    def _manifest(self, plan: Plan, parts: list[WrittenPart[StorePart]], text_encoder: str | None) -> StoreManifest:
        return StoreManifest(
            root=redact(self.corpus.root),
            image_roots=self.settings.image_root,
            encoder=self.checkpoint.identity(),
            precision=sorted({part.entry.precision for part in parts}),
            preprocessing=self.checkpoint.preprocessing(),
            carried=plan.carried,
            headers=plan.headers,
            text_encoder=text_encoder,
            parts=[part.entry for part in parts],
        )


def _name_of(text_encoder: Checkpoint | None) -> str:
    return text_encoder.identity().name if text_encoder else NO_TEXT_ENCODER


# These two import torch and transformers where they run, which spares the driver several seconds.
def _encoder(name: str, weights: str, precision: str, embeds_texts: bool, device: str, threads: int) -> Worker:
    from vaeclip.features.shards import ShardEncoder

    return ShardEncoder(name, weights, precision, device, threads, session.this_node(), embeds_texts)


def _decoder(name: str, weights: str) -> Worker:
    from vaeclip.features.shards import ShardDecoder

    return ShardDecoder(name, weights, threads=1)
