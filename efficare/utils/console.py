"""Console output. Markup is disabled, so names from the data are printed literally."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table

console = Console(markup=False, highlight=False, emoji=False)
LOG_INTERVAL_SECONDS = 20


def log_info(message: str) -> None:
    print(message, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column_name in enumerate(header):
        table.add_column(column_name, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)


@contextmanager
def track_progress(title: str, total: float | None, enabled: bool = True) -> Iterator[Callable[[float | None], None]]:
    """Yield a callback that sets the completed amount. Show a bar on a terminal, otherwise log periodically."""
    stderr_console = Console(stderr=True, markup=False, highlight=False)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    is_bar_hidden = not (enabled and stderr_console.is_terminal)
    last_log_time = time.monotonic()

    def update_progress(completed: float | None) -> None:
        nonlocal last_log_time
        bar.update(task, completed=completed)
        if enabled and is_bar_hidden and time.monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            status = f"{completed / total:.0%}" if total and completed is not None else "still working"
            stderr_console.print(f"{title}: {status}")

    with Progress(*columns, console=stderr_console, transient=True, disable=is_bar_hidden, refresh_per_second=3) as bar:
        task = bar.add_task(title, total=total)
        yield update_progress


def escape_markdown(text: str) -> str:
    """Escape `text` as one line of literal Markdown that cannot start a link, tag, image or table cell."""
    return re.sub(r"([\\|<\[`*])", r"\\\1", " ".join(text.split()))
