"""`vaeclip audit`: store -> a mismatch probability and a duplicate group for every post, and a page of the worst."""

from typing import Any

import pyarrow as pa

from vaeclip import storage
from vaeclip.jobs import console
from vaeclip.jobs.tracking import tracked
from vaeclip.settings import AuditSettings
from vaeclip.store.outputs import Output
from vaeclip.store.parts import Store, total, write_part


def audit(store: storage.PathLike, out: storage.PathLike, **settings: Any) -> dict[str, int]:
    """Find mismatched pairs and duplicates in `store`, with no labels and no model. Returns its counts."""
    chosen, opened = AuditSettings.of(settings), Store(store)
    output = Output.claim(storage.absolute(out), "audit", {"store": opened.fingerprint}, chosen.overwrite)

    from vaeclip.evaluation.audit import audit_page, audit_store

    with console.progress("audit", opened.rows, "posts") as advance:
        found = audit_store(opened, advance)
    output.save(complete=False)
    storage.remove(f"{output.url}/pairs")
    start = 0
    for name, posts in zip(opened.parts, opened.scan(["id", "status", "key"])):
        rows = slice(start, start := start + len(posts))
        columns = {
            name: pa.array(getattr(found, name)[rows], from_pandas=True)
            for name in ("mismatch_probability", "similarity")
        }
        pairs = pa.table(
            {
                "id": posts["id"],
                **columns,
                "duplicate_group": found.groups[rows],
                "status": posts["status"],
                "key": posts["key"],
            }
        )
        write_part(f"{output.url}/pairs/{name.rpartition('.')[0]}.parquet", pairs)
    storage.write(f"{output.url}/report.html", audit_page(opened, found))
    output.finish()
    summary = found.summary()
    with tracked("audit") as run:
        run.log_settings({"store": opened.url})
        run.log_metrics({"audit": summary})
        run.log_file(f"{output.url}/report.html")
    console.show_table(("", "count"), [(name.replace("_", " "), f"{n:,}") for name, n in summary.items()])
    console.show_counts("Status", total(opened.manifest["parts"], "status"))
    console.say(f"Pairs: {output.url}/pairs\nReport: {output.url}/report.html")
    return summary
