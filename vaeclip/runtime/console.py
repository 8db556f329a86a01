"""What the user sees: one progress bar a phase and short tables. Everything else goes to a log file."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vaeclip import cache
from vaeclip.errors import VaeclipError, printable

results = Console(markup=False, highlight=False, emoji=False)
notices = Console(stderr=True, markup=False, highlight=False, emoji=False)
log_file: Path | None = None  # set while the libraries' output is being captured


def say(message: str) -> None:
    results.print(printable(message), soft_wrap=True)


def warn(message: str) -> None:
    notices.print(printable(f"warning: {message}"), soft_wrap=True)


def show_repairs(folder: str, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        say(f"Writing again what is damaged or missing: {folder}/{names[0]}{more}.")


def show_table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(*map(printable, header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(
            *(
                "-" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else printable(str(cell))
                for cell in row
            )
        )
    results.print(table)


def show_counts(title: str, counts: Mapping[str, int]) -> None:
    say(f"{title}: " + "; ".join(f"{name} {n:,}" for name, n in sorted(counts.items(), key=lambda item: -item[1])))


class _Rate(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        return Text(f"{task.completed / (task.elapsed or 1):,.1f} {task.fields['unit']}/s")


@contextmanager
def progress(phase: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances the bar."""
    columns = (
        phase,
        bars.BarColumn(24),
        bars.MofNCompleteColumn(),
        _Rate(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with bars.Progress(
        *columns,
        console=notices,
        refresh_per_second=2,
        speed_estimate_period=600,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(phase, total=total, unit=unit)
        yield lambda steps: bar.advance(task, steps)
        bar.update(task, total=bar.tasks[0].completed)  # early stopping ends short of the total


@contextmanager
def capture_logs(command: str) -> Iterator[None]:
    """For the command line: send all that the libraries print, from Python or C++, to a log file."""
    global log_file
    try:
        log_file = cache.folder("logs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{command}-{os.getpid()}.log"
    except VaeclipError as error:
        _stop(f"error: {error}", 1)
    results.file, notices.file = (os.fdopen(os.dup(number), "w", errors="replace") for number in (1, 2))
    source, sink = os.pipe()
    for number in (1, 2):
        os.dup2(sink, number)
    logging.basicConfig(level=logging.WARNING)

    def copy(path: Path) -> None:
        with open(source, errors="replace") as lines:
            with suppress(OSError), path.open("w", buffering=1) as log:
                log.writelines(map(printable, lines))
            for _ in lines:  # the log's disk is full, and the libraries must not block on their next line
                pass

    threading.Thread(target=copy, args=(log_file,), daemon=True).start()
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
