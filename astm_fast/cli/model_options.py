"""What the commands that load a model share: `--device`, `--precision`, `--picture` and `--import`."""

import importlib
import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[
    str,
    Option(metavar="fp32|bf16|int8", help="int8 is quickest on a CPU; bf16 needs a processor that has it."),
]
Imports = Annotated[
    list[str] | None,
    Option("--import", metavar="MODULE", help="A module or .py file that registers your models; repeatable."),
]
MinFamiliarity = Annotated[
    float | None,
    Option(min=0, metavar="F", help="Call what is less familiar unknown; 0.5 by default, and 0 for nothing."),
]
PictureOption = Annotated[
    str | None,
    Option(metavar="WxH", help="For points from 0 to 1, the picture's size or shape, such as 1080x1920."),
]


def parse_picture(text: str | None) -> tuple[float, float] | None:
    """The width and height in "1920x1080" or "16:9"."""
    if text is None:
        return None
    try:
        width, height = map(float, re.split("[x:,]", text.lower()))
    except ValueError:
        raise ValueError(f"--picture {text}: expected a width and a height, such as 1920x1080") from None
    return width, height


def import_models(modules: list[str] | None) -> None:
    """Import each module, so that its `register_model` calls run. The working folder is searched first."""
    for given in modules or ():
        file = Path(given).expanduser().resolve() if given.endswith(".py") else None
        folder, name = (file.parent, file.stem) if file else (Path.cwd(), given)
        if file and not file.is_file():
            raise ValueError(f"--import {given}: no such file")
        if not all(part.isidentifier() for part in name.replace("-", "_").split(".")):
            raise ValueError(f"--import {given}: expected a module's name, such as my_models, or a .py file")
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise ValueError(f"--import {given}: {error}") from None
        if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
            raise ValueError(f"--import {given}: another module is already called {name}; rename the file")
