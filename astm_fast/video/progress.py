"""What a user sees while poses are estimated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


@contextmanager
def pose_progress(notice: str, frames: int, quiet: bool) -> Iterator[Callable[[], None]]:
    """Say `notice` on stderr. On a terminal, draw a bar that any thread moves by a frame with each call."""
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
    console.print(notice)
    columns = TextColumn("frames"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    hidden = quiet or not console.is_terminal
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=hidden) as bar:
        task = bar.add_task("frames", total=frames)
        yield lambda: bar.advance(task)
