"""`vaeclip embed`: corpus -> staged shards -> parts of a store."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from vaeclip import storage
from vaeclip.corpus.label_tables import PossibleLabels
from vaeclip.corpus.posts import open_rows, read_posts
from vaeclip.corpus.rows import Source
from vaeclip.corpus.sources import find_sources
from vaeclip.errors import redact
from vaeclip.features.checkpoint import Checkpoint, find_checkpoint
from vaeclip.features.cues import CUES_FILE, has_cues
from vaeclip.jobs import cluster
from vaeclip.runtime import console
from vaeclip.runtime.tracking import tracked
from vaeclip.settings import CorpusSettings, EmbedSettings, JobSettings
from vaeclip.store import staging
from vaeclip.store.ledger import LEDGER
from vaeclip.store.parts import Store, summarise, total
from vaeclip.store.planning import Check, Plan, Planner
from vaeclip.store.resume import EarlierWork, earlier_work, publish_parts
from vaeclip.store.reuse import reusable_parts
from vaeclip.store.writer import Writer, in_draft, writing
from vaeclip.threads import cores

_SMALL_WORK = 1024  # images
_CORES_AN_ENCODER = 4


def embed(corpus: storage.PathLike, out: storage.PathLike, **settings: Any) -> Store:
    """Embed every post of `corpus` into the store `out`. Run again, it redoes only what is missing or changed."""
    chosen = EmbedSettings.of(settings)
    corpus = storage.absolute(corpus)
    sources = open_corpus(corpus, chosen)
    return embed_sources(corpus, sources, storage.absolute(out), find_checkpoint(chosen.encoder), chosen)


def open_corpus(corpus: str, settings: CorpusSettings) -> list[Source]:
    """A corpus's sources. A mistyped path or column fails here, before anything heavy loads."""
    sources = find_sources(corpus)
    if labels := getattr(settings, "labels", None):  # the job's own table of labels may lie among them
        sources = [source for source in sources if source.url != storage.absolute(labels)] or sources
    first = sources[0]
    if first.format in ("delimited", "parquet") or first.size < 2**22:  # cheap to open
        rows = open_rows(first, settings)
        if len(sources) == 1 or not PossibleLabels.recognise(first, rows, settings):
            read_posts(first, settings, rows=rows)
    return sources


def corpus_inputs(sources: list[Source], checkpoint: Checkpoint, settings: EmbedSettings) -> list[str]:
    """The files and folders that embedding reads."""
    encoder = [checkpoint.name] * (not storage.is_local(checkpoint.name))
    return [*(source.url for source in sources), *settings.image_root, str(checkpoint.folder), *encoder]


def embed_sources(
    corpus: str,
    sources: list[Source],
    out: str,
    checkpoint: Checkpoint,
    settings: EmbedSettings,
    suffix: str = ".parquet",
    check: Check | None = None,
    on_start: Callable[[], None] = lambda: None,
) -> Store:
    """`check` sees the plan before anything is encoded, and may refuse it. `on_start` is called once it stands."""
    job = {"corpus": corpus, "encoder": checkpoint.weights, "precision": settings.precision}
    job |= settings.only(CorpusSettings)
    inputs = [corpus, *corpus_inputs(sources, checkpoint, settings)]
    with writing(out, "store", job, settings.overwrite, inputs) as writer, tracked("embed") as run:
        started, earlier = time.perf_counter(), earlier_work(writer, summarise)
        reading = Planner(sources, writer, earlier, settings)
        planned = reading.make_plan(suffix, check)
        for note in planned.notes:
            console.say(note)
        console.show_repairs(out, [name for name in earlier.damaged if name in planned.parts or name == CUES_FILE])
        run.log_settings({"corpus": corpus, "store": out} | settings.model_dump())

        on_start()
        tasks = _tasks(planned, earlier, writer, reading)
        parts, images_gone = dict(earlier.entries), 0
        for part in _encode(tasks, sources[0], writer, checkpoint, settings):
            images_gone += part.pop("gone")
            parts[part.pop("planned")] = part
        removals = planned.removals.with_more_images(images_gone)
        if not settings.allow_removals:
            removals.refuse_if_large(out, writer.moved)

        finished = [parts[name] for name in planned.parts]
        precision = sorted({part["precision"] for part in finished})
        has_ledger = LEDGER in earlier.intact or storage.info(reading.ledger.draft)
        publish_parts(
            writer,
            finished,
            dict.fromkeys([CUES_FILE, LEDGER] if has_ledger else [CUES_FILE]),
            root=redact(sources[0].root),
            image_roots=settings.image_root,
            encoder=checkpoint.describe(),
            carried=planned.carried,
            headers=planned.headers,
            precision=precision,
            preprocessing=checkpoint.preprocessing(),
        )
        store, counts = Store(out), total(finished, "status")
        run.log_metrics({"embed": {"posts": store.rows, "seconds": time.perf_counter() - started, "status": counts}})
    done = sum(name in earlier.entries for name in planned.parts)
    kept = f", {done} of {len(planned.parts)} parts already done" if done else ""
    console.say(f"Embedded {store.rows:,} posts in {'/'.join(precision)}{kept}: {out}")
    if removals.posts or removals.images:
        console.say(f"Removed {removals}, which the corpus no longer has.")
    console.show_counts("Status", counts)
    return store


def _tasks(planned: Plan, earlier: EarlierWork, writer: Writer, reading: Planner) -> list[staging.Task]:
    """One task for each part that is not there yet. The first also embeds the cue phrases, if the store lacks them."""
    pending = {name: shard for name, shard in planned.parts.items() if name not in earlier.entries}
    reusable = reusable_parts(pending, {name: url for name, url in earlier.urls.items() if name not in planned.parts})
    needs_cues = not has_cues(writer, earlier.intact)
    if needs_cues and not pending:  # a part is written again from its own embeddings, to have a worker for the cues
        name = min(planned.parts, key=lambda name: planned.parts[name].work)
        pending, reusable = {name: planned.parts[name]}, {name: [name]}
    reading.ensure_staged(pending.values())
    targets = writer.begin(planned.parts)
    return [
        staging.Task(
            root=reading.sources[0].root,
            staged=reading.folder,
            target=in_draft(writer.draft, name) if name in earlier.entries else targets[name],
            draft=writer.draft,
            shard=shard,
            part=name,
            carried=planned.carried,
            reusable={earlier.urls[part]: earlier.entries[part]["checksum"] for part in reusable[name]},
            writes_cues=needs_cues and number == 0,
        )
        for number, (name, shard) in enumerate(pending.items())
    ]


def _encode(
    tasks: list[staging.Task], source: Source, writer: Writer, checkpoint: Checkpoint, settings: EmbedSettings
) -> Iterator[dict[str, Any]]:
    """Each part's entry, as it is written."""
    if not tasks:
        return
    here = cluster.stays_here(settings, sum(task.shard.work for task in tasks) <= _SMALL_WORK)
    encoder = [checkpoint.name] if checkpoint.name.startswith("/") else []
    shared = None if here else cluster.connect(writer.url, source.url, *encoder, *settings.image_root)
    with console.progress("embed", sum(task.shard.rows for task in tasks), "posts") as advance:
        for part in cluster.map_tasks(tasks, *_pools(checkpoint, settings, here), on=shared):
            writer.lock.check_cheaply()
            advance(part["rows"])
            yield part


def encoder_pool(build: Callable[[str, int], Any], settings: JobSettings, here: bool) -> cluster.Pool:
    """Actors that hold an encoder: one a GPU, or one for every few cores. `build` takes the device and the threads."""
    if here:
        return cluster.Pool(partial(build, cluster.local_device(settings.device), cores()))
    capacity = cluster.Capacity.now()
    if capacity.device(settings.device) == "cuda":
        # These reserve no CPU, so that decoders, however many, cannot crowd them out.
        return cluster.Pool(partial(build, "cuda", 1), 0, 1, settings.workers)
    node = capacity.smallest_node
    most = min(_CORES_AN_ENCODER, node, max(1, capacity.cpus // (settings.workers or 1)))
    threads = max(range(1, most + 1), key=lambda n: (n > 1, -(node % n), n))  # leaves the fewest cores idle
    return cluster.Pool(partial(build, "cpu", threads), threads, 0, settings.workers)


def _pools(checkpoint: Checkpoint, settings: EmbedSettings, here: bool) -> list[cluster.Pool]:
    """Decoding is little beside a CPU's encoder, which does its own. It takes many cores to feed a GPU."""
    encoders = encoder_pool(partial(_encoder, checkpoint.name, checkpoint.weights, settings.precision), settings, here)
    decoders = cluster.Pool(partial(_decoder, checkpoint.name, checkpoint.weights, 1))
    return [decoders, encoders] if encoders.gpus else [encoders]


# These two import torch and transformers where they run, which spares the driver several seconds.
def _encoder(*arguments: Any) -> Any:
    from vaeclip.features.shards import ShardEncoder

    encode, node = ShardEncoder(*arguments), cluster.this_node()
    return lambda shard: encode(shard) | {"node": node}


def _decoder(*arguments: Any) -> Any:
    from vaeclip.features.shards import ShardDecoder

    return ShardDecoder(*arguments)
