"""`vaeclip embed`: corpus -> staged shards -> parts of a store."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from vaeclip import storage
from vaeclip.corpus.posts import read_posts
from vaeclip.corpus.rows import Source
from vaeclip.corpus.sources import find_sources
from vaeclip.encoder.checkpoint import Checkpoint, find_checkpoint
from vaeclip.errors import VaeclipError, redact
from vaeclip.jobs import cluster, console
from vaeclip.jobs.tracking import tracked
from vaeclip.settings import CorpusSettings, EmbedSettings, JobSettings
from vaeclip.store import plan
from vaeclip.store.outputs import Output
from vaeclip.store.parts import Store, read_part, summarise, total

_SMALL_CORPUS_BYTES = 64 * 2**20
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
    if sources[0].format in ("delimited", "parquet") or sources[0].size < 2**22:  # cheap to open
        read_posts(sources[0], settings)
    return sources


def embed_sources(
    corpus: str,
    sources: list[Source],
    out: str,
    checkpoint: Checkpoint,
    settings: EmbedSettings,
    suffix: str = ".parquet",
    check: Callable[[list[plan.Shard]], None] | None = None,
) -> Store:
    """`check` sees the plan before anything is encoded, and may refuse it."""
    job = {"corpus": corpus, "encoder": checkpoint.weights, "precision": settings.precision}
    output = Output.claim(out, "store", job | settings.only(CorpusSettings), settings.overwrite)
    root, started = sources[0].root, time.perf_counter()
    shards = stage_sources(sources, out, settings, check)

    carried = list(dict.fromkeys(column for shard in shards for column in shard.carried))
    planned = {shard.part_name(carried, suffix): shard for shard in shards}
    existing = {name for name in storage.listing(out) if name.startswith("part-")}
    pending = [name for name in planned if name not in existing]
    retired = plan.retired_neighbours(pending, existing - planned.keys())
    tasks = [plan.Task(root, out, planned[name].name, name, carried, retired[name]) for name in pending]
    parts = {part["name"]: part for part in output.manifest.get("parts", []) if part["name"] in existing}

    with tracked("embed") as run:
        run.log_settings({"corpus": corpus, "store": out} | settings.model_dump())
        output.save(complete=False, root=redact(root), encoder=checkpoint.describe(), carried=carried)
        here = cluster.stays_here(settings, sum(planned[name].work for name in pending) <= _SMALL_WORK)
        if tasks and not here:
            cluster.connect(root, out, *([checkpoint.name] if checkpoint.name.startswith("/") else []))
        if tasks:
            with console.progress("embed", sum(planned[name].rows for name in pending), "posts") as advance:
                for part in cluster.spread(tasks, *_pools(checkpoint, settings, here), here=here):
                    parts[part["name"]] = part
                    advance(part["rows"])
        finished = [
            parts.get(name) or summarise(name, read_part(f"{out}/{name}", ["status", "label"])) for name in planned
        ]
        precision = sorted({part["precision"] for part in finished})
        output.finish(parts=finished, precision=precision, preprocessing=checkpoint.preprocessing())
        store, counts = Store(out), total(finished, "status")
        run.log_metrics({"embed": {"posts": store.rows, "seconds": time.perf_counter() - started, "status": counts}})
    kept = (
        f", {len(planned) - len(pending)} of {len(planned)} parts already done" if len(pending) < len(planned) else ""
    )
    console.say(f"Embedded {store.rows:,} posts in {'/'.join(precision)}{kept}: {out}")
    console.show_counts("Status", counts)
    return store


def stage_sources(
    sources: list[Source], out: str, settings: EmbedSettings, check: Callable[[list[plan.Shard]], None] | None
) -> list[plan.Shard]:
    """Read the whole corpus into shards under `out`, and refuse it if it is empty or its images are not there."""
    small = sum(source.size for source in sources) <= _SMALL_CORPUS_BYTES
    here = settings.workers == 0 or (small and not cluster.on_cluster())
    if not here:
        cluster.connect(sources[0].root, out)
    stage = partial(plan.stage, settings=settings, store=out, shard_size=settings.shard_size)
    try:
        staged = cluster.spread(sources, cluster.Pool(lambda: stage, size=settings.workers), here=here)
        shards = sorted((shard for some in staged for shard in some), key=lambda shard: shard.name)
        if not shards:
            raise VaeclipError(f"{sources[0].url} holds no posts.")
        if not settings.allow_missing_images:
            plan.check_images_found(shards, sources[0].root)
        if check:
            check(shards)
    except VaeclipError:
        storage.remove(f"{out}/_posts")
        raise
    return shards


def encoder_pool(build: Callable[[str, int], Any], settings: JobSettings, here: bool) -> cluster.Pool:
    """Actors that hold an encoder: one a GPU, or one for every few cores. `build` takes the device and the threads."""
    if here:
        return cluster.Pool(partial(build, cluster.local_device(settings.device), cluster.cores()))
    capacity = cluster.Capacity.now()
    if capacity.device(settings.device) == "cuda":
        # These reserve no CPU, so that decoders, however many, cannot crowd them out.
        return cluster.Pool(partial(build, "cuda", 1), 0, 1, settings.workers)
    node = capacity.smallest_node
    most = min(_CORES_AN_ENCODER, node, max(1, capacity.cpus // (settings.workers or 1)))
    cores = max(range(1, most + 1), key=lambda n: (n > 1, -(node % n), n))  # leaves the fewest cores idle
    return cluster.Pool(partial(build, "cpu", cores), cores, 0, settings.workers)


def _pools(checkpoint: Checkpoint, settings: EmbedSettings, here: bool) -> list[cluster.Pool]:
    """Decoding is little beside a CPU's encoder, which does its own. It takes many cores to feed a GPU."""
    encoders = encoder_pool(partial(_encoder, checkpoint.name, checkpoint.weights, settings.precision), settings, here)
    decoders = cluster.Pool(partial(_decoder, checkpoint.name, checkpoint.weights, 1))
    return [decoders, encoders] if encoders.gpus else [encoders]


# These two import torch and transformers where they run, which spares the driver several seconds.
def _encoder(*arguments: Any) -> Any:
    from vaeclip.encoder.shards import ShardEncoder

    encode, node = ShardEncoder(*arguments), cluster.this_node()
    return lambda shard: encode(shard) | {"node": node}


def _decoder(*arguments: Any) -> Any:
    from vaeclip.encoder.shards import ShardDecoder

    return ShardDecoder(*arguments)
