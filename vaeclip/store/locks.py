"""One job at a time in an output folder. A job that was killed must not keep the next one out."""

import contextvars
import errno
import fcntl
import os
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vaeclip import storage
from vaeclip.errors import VaeclipError
from vaeclip.ownership import WORK

LOCK_PREFIX = "lock"
RENEW_SECONDS = 1.0
EXPIRE_SECONDS = 10.0
_NO_FILE_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

# The locks that this job holds already. `run` takes all of its folders at the start, and its steps ask again.
_held: contextvars.ContextVar[tuple[tuple[str, "Lock"], ...]] = contextvars.ContextVar("held", default=())
_expired_jobs: set[str] = set()


class Lock:
    """What a job has while it holds a folder. The kernel's locks cannot be lost, so this one checks nothing."""

    def check(self) -> None:
        """Stop the job if another one has taken the folder."""

    def check_cheaply(self) -> None:
        """The same without a request, and so up to a second late."""


@contextmanager
def hold(url: str) -> Iterator[Lock]:
    """Keep other jobs out of the folder `url`. Folders that were made only to hold the lock go with it."""
    held = _held.get()
    if lock := dict(held).get(url):
        yield lock
        return
    job = next((lock.job for _, lock in held if isinstance(lock, _Lease)), uuid.uuid4().hex)
    with _file_lock(url, job) if storage.is_local(url) else _Lease(url, job).held() as lock:
        token = _held.set((*held, (url, lock)))
        try:
            yield lock
        finally:
            _held.reset(token)


def _in_use(url: str) -> VaeclipError:
    return VaeclipError(f"Another job is writing to {url}. Wait for it to end, or choose another --out.")


@contextmanager
def _file_lock(url: str, job: str) -> Iterator[Lock]:
    """The kernel releases this lock when its process ends, however that happens."""
    path = Path(url, WORK, LOCK_PREFIX)
    made = [path.parent, *(folder for folder in path.parent.parents if not os.path.lexists(folder))]
    try:
        descriptor = _lock_file(path)
    except BlockingIOError:
        raise _in_use(url) from None
    except OSError as error:
        raise VaeclipError(f"Cannot write to {url}: {error.strerror}. Choose another --out.") from None
    try:
        if descriptor is None:
            with _Lease(url, job).held() as lease:
                yield lease
        else:
            yield Lock()
    finally:
        with suppress(OSError):  # the first folder that is not empty ends this
            path.unlink(missing_ok=True)
            for folder in made:
                folder.rmdir()
        if descriptor is not None:
            os.close(descriptor)


def _lock_file(path: Path) -> int | None:
    """The descriptor of the locked file, or None on a mount that has no locks."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:  # the last holder has just removed the folder
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if error.errno in _NO_FILE_LOCKS:
                return None
            raise
        # The last holder may have removed the file after it was opened here. A lock on that file keeps nobody out.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


class _Lease(Lock):
    """A lock for object stores: a small file that its job rewrites every second.

    A job holds the folder if it writes its own lease and then lists no other. Another job's lease has expired when
    it is seen not to change for `EXPIRE_SECONDS`, so no two clocks need to agree.
    """

    def __init__(self, url: str, job: str) -> None:
        self.url, self.job = url, job
        self.name = f"{LOCK_PREFIX}-{job}"
        self.released = threading.Event()
        self.lost = False

    @contextmanager
    def held(self) -> Iterator[Lock]:
        renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        try:
            self._acquire()
            renewer.start()
            yield self
        finally:
            self.released.set()
            if renewer.is_alive():
                renewer.join()
            with suppress(VaeclipError):  # it expires by itself
                storage.remove_file(self._url(self.name))

    def check(self) -> None:
        self.lost = self.lost or self.name not in self._leases()
        self.check_cheaply()

    def check_cheaply(self) -> None:
        if self.lost:
            raise VaeclipError(f"Another job took over {self.url} while this one was stalled, so this one stops.")

    def _acquire(self) -> None:
        while True:
            for name in self._leases():
                self._wait_until_expired(name)
            self._renew()
            if self._leases() == [self.name]:
                return
            # Two jobs came at the same moment. Each steps back, and one returns sooner.
            storage.remove_file(self._url(self.name))
            time.sleep(random.SystemRandom().uniform(0, RENEW_SECONDS))

    def _wait_until_expired(self, name: str) -> None:
        deadline = time.monotonic() + EXPIRE_SECONDS
        with suppress(FileNotFoundError):  # it was released meanwhile
            first = storage.read(self._url(name))
            while name not in _expired_jobs and time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 4)
                if storage.read(self._url(name)) != first:
                    raise _in_use(self.url)
            _expired_jobs.add(name)  # so a killed job that held several folders is waited for once
            storage.remove_file(self._url(name))

    def _keep_renewing(self) -> None:
        while not self.released.wait(RENEW_SECONDS):
            with suppress(VaeclipError):  # the store may be back in a moment
                if not storage.info(self._url(self.name)):
                    self.lost = True
                    return
                self._renew()

    def _renew(self) -> None:
        storage.write(self._url(self.name), uuid.uuid4().hex.encode())

    def _leases(self) -> list[str]:
        return [name for name in storage.listing(f"{self.url}/{WORK}") if name.startswith(f"{LOCK_PREFIX}-")]

    def _url(self, name: str) -> str:
        return f"{self.url}/{WORK}/{name}"
