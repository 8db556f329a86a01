"""For the command line: keep the libraries' output out of the terminal, and turn errors into exit codes."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from vaeclip import cache
from vaeclip.errors import VaeclipError, printable
from vaeclip.runtime.console import notices, results

log_file: Path | None = None  # set while the libraries' output is being captured


@contextmanager
def capture_logs(command: str) -> Iterator[None]:
    """Send all that the libraries print, from Python or C++, to a log file."""
    global log_file
    try:
        log_file = cache.folder("logs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{command}-{os.getpid()}.log"
    except VaeclipError as error:
        _stop(f"error: {error}", 1)
    _redirect_output(log_file)
    try:
        with _insistent_interrupts():
            yield
    except VaeclipError as error:
        _stop(f"error: {error}", 1)
    except KeyboardInterrupt:
        _stop("Interrupted. The same command continues from here.", 130)
    except Exception as error:
        cache.remember(log_file.with_suffix(".traceback"), printable(traceback.format_exc()).encode(errors="replace"))
        cause = f"{type(error).__name__}: {str(error).strip()[-600:]}"
        _stop(f"error: {cause}\nDetails: {log_file} and its .traceback", 1)


def _redirect_output(path: Path) -> None:
    """The console keeps the real terminal. Standard output and error become a pipe, which a thread copies to `path`."""
    results.file, notices.file = (os.fdopen(os.dup(number), "w", errors="replace") for number in (1, 2))
    source, sink = os.pipe()
    for number in (1, 2):
        os.dup2(sink, number)
    logging.basicConfig(level=logging.WARNING)

    def copy() -> None:
        with open(source, errors="replace") as lines:
            with suppress(OSError), path.open("w", buffering=1) as log:
                log.writelines(map(printable, lines))
            for _ in lines:  # the log's disk is full, and the libraries must not block on their next line
                pass

    threading.Thread(target=copy, daemon=True).start()


@contextmanager
def _insistent_interrupts() -> Iterator[None]:
    """Some libraries swallow a KeyboardInterrupt, so Ctrl-C repeats until it is heard."""
    pressed, heard = threading.Event(), threading.Event()

    def interrupt(*_: Any) -> None:
        pressed.set()
        if not heard.is_set():
            raise KeyboardInterrupt

    def repeat() -> None:
        pressed.wait()
        while not heard.wait(3):
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        heard.set()
        if pressed.is_set():
            raise KeyboardInterrupt


def _stop(message: str, code: int) -> NoReturn:
    notices.print(printable(message), soft_wrap=True)
    sys.exit(code)
