"""What the commands that read a data set share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

LayoutOption = Annotated[
    str | None, Option(metavar="NAME|FILE", help="The skeleton, where the data does not say.")
]
JointsOption = Annotated[
    str | None,
    Option(metavar="PARTS", help="The joints to keep, such as body,hands; by default all but a face mesh."),
]
FpsOption = Annotated[float | None, Option(help="The files' frames a second, in place of their time stamps.")]
FormatOption = Annotated[
    str | None,
    Option(metavar="NAME", help="The files' format, such as csv or movenet, in place of detection."),
]
ProtocolOption = Annotated[
    str | None, Option(metavar="NAME", help="A standard split, such as xsub or xview.")
]
GroupOption = Annotated[
    str | None, Option(metavar="REGEX", help="Keep clips whose names match alike on one side of the split.")
]
AnnotationsOption = Annotated[
    Path | None,
    Option(metavar="PATH", help="A file or folder of annotations, in place of those beside the recordings."),
]
TierOption = Annotated[
    str | None, Option(metavar="NAME", help="The tier with the actions, where annotations have several.")
]
IgnoreOption = Annotated[Path | None, Option(metavar="FILE", help="A list of clips to leave out.")]
ScoredOption = Annotated[
    bool | None,
    Option(
        "--scored/--no-scored", help="Whether an array's third channel is a confidence.", show_default=False
    ),
]
SkipBadOption = Annotated[bool | None, Option("--skip-bad", help="Leave out bad clips, and say which.")]


@contextmanager
def reading_progress() -> Iterator[Callable[[int, int | None], None]]:
    """A `progress` callback that draws a bar on a terminal, if and while clips are read."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # Without a thread of its own, because the readers fork.
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
    task = bar.add_task("Reading clips")

    def advance(done: int, total: int | None) -> None:
        if console.is_terminal and done % 100 == 0:
            bar.start()
            bar.update(task, completed=done, total=total, refresh=True)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
