"""`vaeclip audit`: store -> a mismatch probability and a duplicate group for every post, and a page of the worst."""

from typing import Any

from vaeclip import storage
from vaeclip.manifest import Files
from vaeclip.runtime import console
from vaeclip.runtime.tracking import tracked
from vaeclip.store.parts import write_part
from vaeclip.store.reader import Store, derived_name
from vaeclip.store.settings import OutputSettings
from vaeclip.store.writer import in_draft, writing


def audit(store: storage.PathLike, out: storage.PathLike, **settings: Any) -> dict[str, int]:
    """Find mismatched pairs and duplicates in `store`, with no labels and no model. Returns its counts."""
    chosen, opened, out = OutputSettings.of(settings), Store(store), storage.absolute(out)
    names = [f"pairs/{derived_name(part)}" for part in opened.parts]
    with writing(out, "audit", {"store": opened.digest}, chosen.overwrite, [opened.url], names) as writer:
        from vaeclip.review.audit import audit_page, audit_store

        with console.progress("audit", opened.rows, "posts") as advance:
            found = audit_store(opened, advance)
        files: Files = {"report.html": None}
        start = 0
        for name, posts in zip(names, opened.scan(["id", "status", "key"])):
            files[name] = write_part(in_draft(writer.draft, name), found.table(posts, start))
            start += len(posts)
        storage.write(f"{writer.draft}/report.html", audit_page(opened, found))
        writer.publish(files=files)

        summary = found.summary()
        with tracked("audit") as run:
            run.log_settings({"store": opened.url})
            run.log_metrics({"audit": summary})
            run.log_file(f"{out}/report.html")
    console.show_table(("", "count"), [(name.replace("_", " "), f"{n:,}") for name, n in summary.items()])
    console.show_counts("Status", opened.status_counts())
    console.say(f"Pairs: {out}/pairs\nReport: {out}/report.html")
    return summary
