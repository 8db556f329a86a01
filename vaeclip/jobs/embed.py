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
from vaeclip.errors import redact
from vaeclip.jobs import cluster, console
from vaeclip.jobs.staging import Check, plan_parts
from vaeclip.jobs.tracking import tracked
from vaeclip.settings import CorpusSettings, EmbedSettings, JobSettings
from vaeclip.store import plan
from vaeclip.store.outputs import Output
from vaeclip.store.parts import Store, entries, summarise, total
from vaeclip.store.reuse import reusable_parts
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
    check: Check | None = None,
) -> Store:
    """`check` sees the plan before anything is encoded, and may refuse it."""
    job = {"corpus": corpus, "encoder": checkpoint.weights, "precision": settings.precision}
    output = Output.claim(out, "store", job | settings.only(CorpusSettings), settings.overwrite)
    root, started = sources[0].root, time.perf_counter()
    found = plan_parts(sources, out, settings, suffix, check)

    planned, pending, carried, existing = found.parts, found.pending, found.carried, found.existing
    retired = reusable_parts(out, {name: planned[name] for name in pending}, existing - planned.keys())
    tasks = [plan.Task(root, out, planned[name], name, carried, retired[name]) for name in pending]
    parts = {part["name"]: part for part in output.manifest.get("parts", []) if part["name"] in existing}

    with tracked("embed") as run:
        run.log_settings({"corpus": corpus, "store": out} | settings.model_dump())
        output.save(complete=False, root=redact(root), encoder=checkpoint.describe(), carried=carried)
        if tasks:
            here = cluster.stays_here(settings, sum(task.shard.work for task in tasks) <= _SMALL_WORK)
            encoder = [checkpoint.name] if checkpoint.name.startswith("/") else []
            shared = None if here else cluster.connect(out, sources[0].url, *encoder)
            with console.progress("embed", sum(task.shard.rows for task in tasks), "posts") as advance:
                for part in cluster.spread(tasks, *_pools(checkpoint, settings, here), on=shared):
                    parts[part.pop("planned")] = part
                    advance(part["rows"])
        finished = entries(out, planned, parts, summarise, ["status", "label"])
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
    from vaeclip.encoder.shards import ShardEncoder

    encode, node = ShardEncoder(*arguments), cluster.this_node()
    return lambda shard: encode(shard) | {"node": node}


def _decoder(*arguments: Any) -> Any:
    from vaeclip.encoder.shards import ShardDecoder

    return ShardDecoder(*arguments)
