"""`vaeclip.add_columns`: store -> one part of a column group for each of its parts. No image is encoded again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vaeclip import storage
from vaeclip.features.checkpoint import Checkpoint
from vaeclip.features.fingerprints import FINGERPRINTS
from vaeclip.features.sentences import find_text_encoder, sentence_group
from vaeclip.jobs.settings import ColumnSettings
from vaeclip.manifest import ColumnGroupManifest
from vaeclip.runtime import console
from vaeclip.runtime.placement import Placement, Step, is_small, place
from vaeclip.runtime.pools import Pool, Worker, encoder_pool, in_bundles, map_tasks
from vaeclip.runtime.settings import RuntimeSettings
from vaeclip.store.column_groups import FOLDER, SUFFIX, ColumnGroup
from vaeclip.store.derived import DerivedParts, summarise_derived_part, write_group_part
from vaeclip.store.group_reuse import OutdatedParts
from vaeclip.store.reader import Store
from vaeclip.store.writer import writing
from vaeclip.threads import map_on_cores

# Every store that `embed` writes has these, and the text encoder's group unless that is switched off.
STANDARD_GROUPS = [FINGERPRINTS]


def add_columns(store: storage.PathLike, *groups: ColumnGroup, **settings: Any) -> Store:
    """Keep column groups in `store`, or bring them up to date. With none named, it adds those that `embed` writes."""
    chosen, opened = ColumnSettings.of(settings), Store(store)
    if not groups:
        return add_standard_groups(opened, find_text_encoder(opened.url, chosen.text_encoder), chosen)
    for group in groups:
        _add_group(opened, group, Step.COLUMNS, chosen, partial(_plain_pool, group))
    return Store(store)


def add_standard_groups(
    store: Store, text_encoder: Checkpoint | None, settings: RuntimeSettings, also_reads: Sequence[str] = ()
) -> Store:
    """`also_reads` are carried columns that the text encoder reads after the text."""
    for group in STANDARD_GROUPS:
        _add_group(store, group, Step.COLUMNS, settings, partial(_plain_pool, group))
    if text_encoder:
        precision = "fp32" if store.manifest.job.get("precision") == "fp32" else "auto"
        pool_for = partial(_sentence_pool, text_encoder, also_reads, precision)
        group = sentence_group(text_encoder, also_reads)
        _add_group(store, group, Step.SENTENCES, settings, pool_for, text_encoder.shared_folders)
    return Store(store.url)


def say_how_to_keep(store: Store, consequence: str) -> None:
    console.say(
        f"{store.url} lacks the text encoder's columns, {consequence}. "
        "To add them, run its `embed` again with a text encoder. No image is encoded again."
    )


def _add_group(
    store: Store,
    group: ColumnGroup,
    step: Step,
    settings: RuntimeSettings,
    pool_for: Callable[[DerivedParts, Placement], Pool],
    inputs: Sequence[str] = (),
) -> None:
    out = f"{store.url}/{FOLDER}/{group.name}"
    with writing(out, "columns", group.identity, overwrite=True) as writer:
        parts = DerivedParts(store, writer, summarise_derived_part, SUFFIX)
        console.show_repairs(out, parts.damaged)
        if rows := parts.rows_to_do:
            placement = place(step, rows, settings, out=out, inputs=[store.url, *inputs])
            is_quick = step is Step.COLUMNS
            bundles = in_bundles(parts.tasks, placement) if is_quick else [[task] for task in parts.tasks]
            with console.progress(group.name, rows, "posts", hidden=is_quick and is_small(step, rows)) as advance:
                for written in map_tasks(bundles, pool_for(parts, placement), placement=placement):
                    advance(parts.add(written))
        parts.publish(ColumnGroupManifest, encoder=group.encoder)


def _plain_pool(group: ColumnGroup, parts: DerivedParts, placement: Placement) -> Pool:
    return Pool(partial(_group_writer, group, 1 if placement.on_ray else None), size=placement.settings.workers)


def _group_writer(group: ColumnGroup, threads: int | None) -> Worker:
    return lambda tasks: map_on_cores(partial(write_group_part, group), tasks, threads)


def _sentence_pool(
    checkpoint: Checkpoint, also_reads: Sequence[str], precision: str, parts: DerivedParts, placement: Placement
) -> Pool:
    outdated = OutdatedParts.read(parts.outdated_urls())
    return encoder_pool(partial(_sentence_writer, checkpoint, also_reads, precision, outdated), placement)


def _sentence_writer(
    checkpoint: Checkpoint,
    also_reads: Sequence[str],
    precision: str,
    outdated: OutdatedParts,
    device: str,
    threads: int,
) -> Worker:
    """The encoder has threads of its own."""
    group = sentence_group(checkpoint, also_reads, precision, device, threads)
    return lambda tasks: [write_group_part(group, task, outdated) for task in tasks]
