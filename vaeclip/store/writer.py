"""How every job writes its output folder.

A job holds the folder's lock, writes its files into a draft under `WORK`, and publishes them when all are there.
Until then the earlier output stays as it was. Publishing deletes only files that the manifest lists as its own.
"""

import json
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vaeclip import hashing, storage
from vaeclip.errors import VaeclipError, redact
from vaeclip.manifest import MANIFEST, Files, Manifest, format_version_of, read_manifest
from vaeclip.ownership import FILES_OF_KIND, WORK, own_files, replacement_marks
from vaeclip.store.locks import LOCK_PREFIX, Lock, hold

# A job records where its input lay, but it is the same job after that input has moved.
_LOCATIONS = {"corpus", "source"}
# A part in a draft has this suffix, since some readers take `**/*.parquet` even from folders that start with `_`.
_DRAFT_SUFFIX = ".draft"


@contextmanager
def reserve(url: str, kind: str, inputs: Iterable[str | None] = (), names: Collection[str] = ()) -> Iterator[Lock]:
    """Hold a folder, after checking that it can take an output of this kind without harm to any other file.

    `names` are the files that the job will write besides those that every output of its kind has.
    """
    entry = storage.info(url)
    if entry and entry["type"] != "directory":
        raise VaeclipError(f"{url} is a file. --out names a folder.")
    refuse_inputs_inside(url, inputs)
    with hold(url) as lock:
        manifest = read_manifest(url)
        if manifest and manifest.kind != kind:
            raise VaeclipError(f"{url} holds another kind of output ({manifest.kind}). Choose another --out.")
        if manifest and manifest.publishing is not None:
            manifest = _complete_publishing(url, manifest)
        needed = [*FILES_OF_KIND[kind], *names]
        if manifest is None:
            needed.append(MANIFEST)  # another program may have written one
        _refuse_taken(url, needed, own_files(url, manifest))
        if kind in ("store", "scores", "matches") and manifest is None:
            _refuse_visible_files(url)
        yield lock


@contextmanager
def writing(
    url: str,
    kind: str,
    job: dict[str, Any],
    overwrite: bool,
    inputs: Iterable[str | None] = (),
    names: Collection[str] = (),
) -> Iterator["Writer"]:
    """Reserve the folder for `job`, which is all that tells this job from another of its kind."""
    with reserve(url, kind, inputs, names) as lock:
        writer = Writer(url, kind, job, lock)
        if not overwrite:
            writer.refuse_other_job()
        try:
            yield writer
        except Exception:
            with suppress(VaeclipError):  # the first error is the one to report
                writer.leave_no_trace()
            raise


def refuse_inputs_inside(out: str, inputs: Iterable[str | None]) -> None:
    folder = storage.canonical(out)
    for url in filter(None, inputs):
        if storage.is_within(storage.canonical(url), folder) or storage.is_within(url, out):
            raise VaeclipError(
                f"--out {out} contains {url}, which this job reads. An output may not contain its own input, "
                f"so choose another folder, such as {out}/results."
            )


def in_draft(draft: str, name: str) -> str:
    """Where a file of the output lies until it is published."""
    return f"{draft}/{name}{_DRAFT_SUFFIX if posixpath.basename(name).startswith('part-') else ''}"


def drafted_files(draft: str) -> dict[str, str]:
    """The name in the output of each file in a draft, with its URL."""
    return {name.removesuffix(_DRAFT_SUFFIX): f"{draft}/{name}" for name in storage.walk(draft)}


class Writer:
    """One job's hold on its output folder."""

    def __init__(self, url: str, kind: str, job: dict[str, Any], lock: Lock) -> None:
        self.url, self.kind, self.lock = url, kind, lock
        self.job = json.loads(redact(json.dumps(job)))
        self.manifest = read_manifest(url)  # of what the folder holds now, which may be another job's output
        self.own = own_files(url, self.manifest)
        self.scratch = _scratch(url, self.job)  # kept for this job's next run, and removed by `publish`
        self.draft = f"{self.scratch}/draft"
        self.checkpoints = f"{self.scratch}/checkpoints"

    @property
    def same_job(self) -> bool:
        return self.manifest is not None and _identity(self.manifest.job) == _identity(self.job)

    @property
    def moved(self) -> bool:
        """Whether the input lies elsewhere than it did for the output in the folder."""
        earlier = self.manifest.job if self.manifest else self.job
        return any(earlier.get(name) != self.job.get(name) for name in _LOCATIONS)

    def refuse_other_job(self) -> None:
        if self.manifest and not self.same_job and self._has_results(self.manifest):
            theirs, ours = _identity(self.manifest.job), _identity(self.job)
            raise self.other_job_error([name for name in ours | theirs if ours.get(name) != theirs.get(name)])

    def other_job_error(self, differing: list[str]) -> VaeclipError:
        return VaeclipError(
            f"{self.url} holds a different job (it differs in: {', '.join(differing)}). "
            "Choose another --out, or pass --overwrite to replace it."
        )

    def present(self) -> set[str]:
        """The own files that are in the folder."""
        return _existing(self.url, self.own)

    def intact(self) -> dict[str, str]:
        """The files that this same job has published and that still hold what it wrote, with their checksums."""
        if not self.manifest or not self.same_job:
            return {}
        recorded = {name: checksum for name, checksum in self.own.items() if checksum}
        if self.manifest.versions and self.manifest.versions == _versions(self.url, self.own):
            return recorded
        found = storage.map_urls(storage.file_checksum, [f"{self.url}/{name}" for name in recorded])
        return {name: checksum for (name, checksum), now in zip(recorded.items(), found) if now == checksum}

    def damaged(self, intact: Collection[str]) -> list[str]:
        """The files that this same job has published and that have changed or gone since, given `intact()`."""
        return [name for name, checksum in self.own.items() if self.same_job and checksum and name not in intact]

    def is_finished(self) -> bool:
        return self.manifest is not None and self.same_job and self.manifest.complete

    def begin(self, names: Collection[str] = ()) -> dict[str, str]:
        """Start the work. Returns the URL at which to write each of `names`.

        That is in the draft, unless the output folder holds nothing that must be protected or that readers could see
        twice. Writing straight into it then spares an object store a copy of every part.
        """
        _refuse_taken(self.url, names, self.own)
        present = self.present()
        if self.manifest and present:
            holds_other_files = present - {*names, *FILES_OF_KIND[self.kind]}
            if self.manifest.complete or not self.same_job or holds_other_files:
                return {name: in_draft(self.draft, name) for name in names}
        self._save(self._unfinished(Manifest(kind=self.kind), dict.fromkeys([*sorted(present), *names])))
        return {name: f"{self.url}/{name}" for name in names}

    def announce(self) -> None:
        """Mark a folder that holds nothing yet as this job's, and unfinished."""
        if not self.present():
            self.begin()

    def publish(
        self, manifest: Manifest | None = None, files: Files | None = None, later: Collection[str] = ()
    ) -> None:
        """Make `files` the output, in place of the earlier one. Left out, they are all the files in the draft.

        Each is taken from the draft if it is there, and must otherwise be in the folder already. A checksum of None
        is worked out here. `later` are files that this job will add afterwards. `manifest` has the fields that are
        particular to this kind of output.
        """
        drafted = drafted_files(self.draft)
        files = dict.fromkeys(sorted(drafted)) if files is None else dict(files)
        moving = [name for name in files if name in drafted]
        _refuse_taken(self.url, [*files, *later], self.own)
        present = self.present()
        if lost := sorted(files.keys() - drafted.keys() - present):
            raise VaeclipError(f"{self.url}/{lost[0]} went while the job ran. Run the same command again.")
        for name, checksum in files.items():
            files[name] = checksum or storage.file_checksum(drafted.get(name, f"{self.url}/{name}"))

        steps = dict.fromkeys(sorted(present - files.keys()), "remove") | dict.fromkeys(moving, "move")
        manifest = self._unfinished(manifest or Manifest(kind=self.kind), files | dict.fromkeys(later))
        manifest = manifest.model_copy(update={"publishing": steps})
        self.lock.check()
        if steps:  # recorded first, so that the next job can complete them if this one is killed
            manifest.save(self.url)
        self.manifest = _complete_publishing(self.url, manifest)
        self.own = own_files(self.url, self.manifest)
        self.clear_work()

    @property
    def sheets(self) -> dict[str, str]:
        """The spreadsheets that jobs have left for people, with their checksums as written. See `store.sheets`."""
        return dict(self.manifest.sheets or {}) if self.manifest else {}

    def record_sheet(self, name: str, checksum: str) -> None:
        assert self.manifest, "a sheet is written after its output"
        self._save(self.manifest.model_copy(update={"sheets": self.sheets | {name: checksum}}))

    def clear_work(self) -> None:
        """Remove the scratch folders of all jobs, and what killed ones left half written."""
        for name in storage.listing(f"{self.url}/{WORK}"):
            if not name.startswith(LOCK_PREFIX):
                storage.remove_tree(f"{self.url}/{WORK}/{name}")
        for name in filter(storage.is_temporary, storage.listing(self.url)):
            storage.remove_file(f"{self.url}/{name}")

    def leave_no_trace(self) -> None:
        """After a failure, take back what the job set up, unless it holds work that the next run can use."""
        self.lock.check()
        self.manifest = read_manifest(self.url)
        if self.manifest and self.same_job and not self.manifest.complete:
            # A worker may yet write a file that the manifest has reserved, and nothing else would list it.
            if self.own or self._has_results(self.manifest):
                return
            storage.remove_file(f"{self.url}/{MANIFEST}")
        if not any(storage.walk(self.draft)) and not any(storage.walk(self.checkpoints)):
            storage.remove_tree(self.scratch)

    def _has_results(self, manifest: Manifest) -> bool:
        checkpoints = f"{_scratch(self.url, manifest.job)}/checkpoints"
        is_published = manifest.complete or manifest.publishing is not None
        return is_published or bool(self.present()) or any(storage.walk(checkpoints))

    def _unfinished(self, manifest: Manifest, files: Files) -> Manifest:
        """`manifest` with the fields that every output has. Spreadsheets outlive the output that they came with."""
        version = format_version_of(self.kind)
        return manifest.model_copy(
            update={"format_version": version, "job": self.job, "files": files, "sheets": self.sheets or None}
        )

    def _save(self, manifest: Manifest) -> None:
        self.lock.check()
        manifest.save(self.url)
        self.manifest, self.own = manifest, own_files(self.url, manifest)


def _identity(job: dict[str, Any]) -> dict[str, Any]:
    """Settings that are not set do not count, so that a job stays the same when a release adds one."""
    return {name: value for name, value in job.items() if name not in _LOCATIONS and value not in (None, [])}


def _scratch(url: str, job: dict[str, Any]) -> str:
    return f"{url}/{WORK}/{hashing.digest(_identity(job))}"


def _complete_publishing(url: str, manifest: Manifest) -> Manifest:
    """Carry out the manifest's `publishing` steps and mark it complete. Each step can be repeated safely."""
    steps, draft = manifest.publishing or {}, f"{_scratch(url, manifest.job)}/draft"
    marks = replacement_marks(manifest)
    for mark in marks:
        storage.write(f"{url}/{mark}", b"vaeclip is replacing the parts in this folder.\n")
    # Outdated parts go before new ones arrive, or a reader could see a post in both.
    outdated = [f"{url}/{name}" for name, step in steps.items() if step == "remove"]
    list(storage.map_urls(storage.remove_file, outdated))
    targets = {source: f"{url}/{name}" for name, source in drafted_files(draft).items() if steps.get(name) == "move"}
    list(storage.map_urls(lambda source: storage.move(source, targets[source]), list(targets)))
    for mark in marks:
        storage.remove_file(f"{url}/{mark}")
    for folder in {posixpath.dirname(name) for name in outdated} - {url}:
        storage.remove_if_empty(folder)

    versions = _versions(url, manifest.files or {})
    manifest = manifest.model_copy(update={"publishing": None, "complete": True, "versions": versions})
    manifest.save(url)
    return manifest


def _listed(url: str, names: Iterable[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Those of `names` that exist, with their descriptions, from one listing of each folder."""
    by_folder = defaultdict(list)
    for name in names:
        by_folder[posixpath.dirname(name)].append(name)
    for folder, some in by_folder.items():
        entries = storage.listing(f"{url}/{folder}".rstrip("/"))
        yield from ((name, entries[file]) for name in some if (file := posixpath.basename(name)) in entries)


def _existing(url: str, names: Iterable[str]) -> set[str]:
    return {name for name, entry in _listed(url, names) if entry["type"] != "directory"}


def _refuse_taken(url: str, names: Iterable[str], own: Files) -> None:
    new = [name for name in names if name not in own]
    folders = {posixpath.dirname(name) for name in new} - {""}
    files_in_place_of_folders = _existing(url, folders)
    if taken := [*dict(_listed(url, new)), *files_in_place_of_folders]:
        raise VaeclipError(
            f"This job would replace {url}/{taken[0]}, which no vaeclip manifest lists as its own. "
            "Move it away, or choose another --out."
        )


def _refuse_visible_files(url: str) -> None:
    """Parquet readers take every file in a folder for a part, unless its name starts with one of these."""
    if others := [name for name in storage.listing(url) if not name.startswith(("_", "."))]:
        raise VaeclipError(f"{url} holds other files, such as {others[0]}. Choose an empty folder for --out.")


def _versions(url: str, files: Files) -> str | None:
    """A digest of the files' ETags. While it is unchanged, an object store need not be read to check them."""
    if storage.is_local(url):
        return None
    tags = {name: entry.get("ETag") or entry.get("etag") for name, entry in _listed(url, filter(files.get, files))}
    return hashing.digest(tags) if tags and all(tags.values()) else None
