"""What the user sees: one progress bar a phase and short tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vaeclip.errors import printable

results = Console(markup=False, highlight=False, emoji=False)
notices = Console(stderr=True, markup=False, highlight=False, emoji=False)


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
        table.add_row(*map(_cell, row))
    results.print(table)


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else printable(str(value))


def show_counts(title: str, counts: Mapping[str, int]) -> None:
    say(f"{title}: " + "; ".join(f"{name} {n:,}" for name, n in sorted(counts.items(), key=lambda item: -item[1])))


class _Rate(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        return Text(f"{task.completed / (task.elapsed or 1):,.1f} {task.fields['unit']}/s")


@contextmanager
def progress(phase: str, total: int, unit: str, hidden: bool = False) -> Iterator[Callable[[int], None]]:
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
        disable=hidden,
        refresh_per_second=2,
        speed_estimate_period=600,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(phase, total=total, unit=unit)
        yield lambda steps: bar.advance(task, steps)
        bar.update(task, total=bar.tasks[0].completed)  # early stopping ends short of the total
