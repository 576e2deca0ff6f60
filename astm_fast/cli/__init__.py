"""The `astm-fast` command line.

Each command is the function of the same name in a module of this package. A command imports the library
inside its body, so that `--help` does not wait for torch. The runtime has the modules of only some commands.
"""

import importlib
import importlib.util
import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from astm_fast import NEEDS_FULL_PACKAGE, __version__

# In the order that `--help` lists them.
COMMANDS: tuple[str, ...] = (
    "demo",
    "train",
    "evaluate",
    "compare",
    "predict",
    "count",
    "add_class",
    "export",
    "report",
    "pose",
    "show",
    "prepare",
    "inspect",
    "info",
    "check",
)
# OpenMP's threads usually spin for milliseconds. On a busy machine, one then spends its whole turn waiting
# for another that is paused, at every kernel. So many spins still outlast the Python between two kernels.
_SPINS = "10000"
_NAMES = [name.replace("_", "-") for name in COMMANDS]


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    typer.echo(f"Warning: {message}", err=True)


def _module_of(command: str) -> str:
    return f"{__name__}.{command.replace('-', '_')}"


class _Commands(TyperGroup):
    """Loads a command when it is asked for. Bad input and warnings become plain lines on stderr."""

    def list_commands(self, ctx: Any) -> list[str]:
        return [name for name in _NAMES if importlib.util.find_spec(_module_of(name))]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _NAMES:
            # Typer suggests the nearest of these.
            self.commands = {name: self.get_command(ctx, name) for name in self.list_commands(ctx)}
            return None
        module = _module_of(cmd_name)
        if not importlib.util.find_spec(module):
            raise ValueError(f"`astm-fast {cmd_name}` {NEEDS_FULL_PACKAGE}")
        alone = typer.Typer(add_completion=False, rich_markup_mode=None)
        alone.command()(getattr(importlib.import_module(module), module.rpartition(".")[2]))
        return typer.main.get_command(alone)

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
    cls=_Commands,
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


def main() -> None:
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
    app(prog_name="astm-fast")
