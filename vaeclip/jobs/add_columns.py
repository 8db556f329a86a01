"""`vaeclip.add_columns`: store -> one part of a column group for each of its parts. Nothing is encoded again."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vaeclip import storage
from vaeclip.features.fingerprints import FINGERPRINTS
from vaeclip.manifest import ColumnGroupManifest
from vaeclip.runtime import console
from vaeclip.runtime.placement import Step, is_small, place
from vaeclip.runtime.pools import Pool, in_bundles, map_tasks
from vaeclip.runtime.settings import RuntimeSettings
from vaeclip.store.column_groups import FOLDER, SUFFIX, ColumnGroup
from vaeclip.store.derived import DerivedParts, PartTask, summarise_derived_part, write_group_part
from vaeclip.store.reader import Store
from vaeclip.store.writer import writing
from vaeclip.threads import map_on_cores

# Every store that `embed` writes has these.
STANDARD_GROUPS = [FINGERPRINTS]


def add_columns(store: storage.PathLike, *groups: ColumnGroup, **settings: Any) -> Store:
    """Keep column groups in `store`, or bring them up to date. With none named, it adds the standard ones."""
    chosen, opened = RuntimeSettings.of(settings), Store(store)
    for group in groups or STANDARD_GROUPS:
        _add_group(opened, group, chosen)
    return Store(store)


def _add_group(store: Store, group: ColumnGroup, settings: RuntimeSettings) -> None:
    out = f"{store.url}/{FOLDER}/{group.name}"
    with writing(out, "columns", group.identity, overwrite=True) as writer:
        parts = DerivedParts(store, writer, summarise_derived_part, SUFFIX)
        console.show_repairs(out, parts.damaged)
        placement = place(Step.COLUMNS, parts.rows_to_do, settings, out=out, inputs=[store.url])
        pool = Pool(partial(_group_writer, group, 1 if placement.on_ray else None), size=settings.workers)
        is_quick = is_small(Step.COLUMNS, parts.rows_to_do)
        with console.progress(group.name, parts.rows_to_do, "posts", hidden=is_quick) as advance:
            for written in map_tasks(in_bundles(parts.tasks, placement), pool, placement=placement):
                advance(parts.add(written))
        parts.publish(ColumnGroupManifest)


def _group_writer(group: ColumnGroup, threads: int | None) -> Callable[[list[PartTask]], Any]:
    return lambda tasks: map_on_cores(partial(write_group_part, group), tasks, threads)
