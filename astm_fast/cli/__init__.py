"""The `astm-fast` command line.

Each command is the function of the same name in a module of this package. A command imports the library
inside its body, so that `--help` does not wait for torch.
"""

import importlib
import io
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from astm_fast import __version__

# In the order that `--help` lists them.
COMMANDS: tuple[str, ...] = (
    "demo",
    "train",
    "evaluate",
    "compare",
    "predict",
    "export",
    "report",
    "pose",
    "show",
    "prepare",
    "inspect",
    "info",
    "check",
)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    typer.echo(f"Warning: {message}", err=True)


class _PlainErrors(TyperGroup):
    """Reports bad input and warnings as plain lines on stderr, with no traceback or source line."""

    def invoke(self, ctx: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit its encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise  # `| head` closed the pipe: typer exits quietly
            except (ValueError, OSError, FloatingPointError) as error:
                typer.echo(f"Error: {error}", err=True)
                raise typer.Exit(1) from error


app = typer.Typer(
    cls=_PlainErrors,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"astm-fast {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train and run skeleton-based action recognition."""


for _name in COMMANDS:
    app.command()(getattr(importlib.import_module(f"{__name__}.{_name}"), _name))


def main() -> None:
    app(prog_name="astm-fast")
