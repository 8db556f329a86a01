"""`vaeclip audit`: store -> a mismatch probability and a duplicate group for every post, and a page of the worst."""

from typing import TYPE_CHECKING, Any

import pyarrow as pa

from vaeclip import storage
from vaeclip.manifest import Files
from vaeclip.runtime import console
from vaeclip.runtime.tracking import tracked
from vaeclip.settings import AuditSettings
from vaeclip.store.parts import Store, total, write_part
from vaeclip.store.writer import in_draft, writing

if TYPE_CHECKING:
    from vaeclip.review.audit import Audit


def audit(store: storage.PathLike, out: storage.PathLike, **settings: Any) -> dict[str, int]:
    """Find mismatched pairs and duplicates in `store`, with no labels and no model. Returns its counts."""
    chosen, opened = AuditSettings.of(settings), Store(store)
    out = storage.absolute(out)
    names = [f"pairs/{name}" for name in opened.derived_parts()]
    with writing(out, "audit", {"store": opened.fingerprint}, chosen.overwrite, [opened.url], names) as writer:
        from vaeclip.review.audit import audit_page, audit_store

        with console.progress("audit", opened.rows, "posts") as advance:
            found = audit_store(opened, advance)
        files: Files = {"report.html": None}
        start = 0
        for name, posts in zip(names, opened.scan(["id", "status", "key"])):
            rows = slice(start, start := start + len(posts))
            files[name] = write_part(in_draft(writer.draft, name), _pairs(posts, found, rows))
        storage.write(f"{writer.draft}/report.html", audit_page(opened, found))
        writer.publish(files)
        summary = found.summary()
        with tracked("audit") as run:
            run.log_settings({"store": opened.url})
            run.log_metrics({"audit": summary})
            run.log_file(f"{out}/report.html")
    console.show_table(("", "count"), [(name.replace("_", " "), f"{n:,}") for name, n in summary.items()])
    console.show_counts("Status", total(opened.manifest["parts"], "status"))
    console.say(f"Pairs: {out}/pairs\nReport: {out}/report.html")
    return summary


def _pairs(posts: pa.Table, found: "Audit", rows: slice) -> pa.Table:
    return pa.table(
        {
            "id": posts["id"],
            "mismatch_probability": pa.array(found.mismatch_probability[rows], from_pandas=True),
            "similarity": pa.array(found.similarity[rows], from_pandas=True),
            "duplicate_group": found.groups[rows],
            "status": posts["status"],
            "key": posts["key"],
        }
    )
