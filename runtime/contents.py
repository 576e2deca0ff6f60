"""Which modules of astm_fast the runtime holds. That follows from their imports, read without running them.

It holds all that `astm_fast.inference` imports, and each command whose imports need no other libraries.
`python runtime/contents.py` prints the list, and why each of the other commands is left out.
"""

import ast
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The libraries that the runtime installs: the name in an import, and the name among the requirements.
LIBRARIES = {
    "numpy": "numpy",
    "rich": "rich",
    "safetensors": "safetensors",
    "typer": "typer",
    "yaml": "pyyaml",
}
ENTRY_POINTS = (
    "astm_fast.__main__",
    "astm_fast.inference",
    "astm_fast.cli.predict",
    "astm_fast.data.readers.custom",
)


class LacksLibrary(Exception):
    """A module imports, directly or not, a library that the runtime does not install."""


def modules() -> set[str]:
    """The runtime's modules and packages. Raises `LacksLibrary` if an entry point would not work in it."""
    shipped = needed_by(*ENTRY_POINTS)
    for command in commands():
        if not why_left_out(command):
            shipped |= needed_by(command)
    return shipped


def commands() -> list[str]:
    """The module of each name in `astm_fast.cli.COMMANDS`."""
    assignments = (node for node in _parsed("astm_fast.cli").body if isinstance(node, ast.AnnAssign))
    names = next(node.value for node in assignments if ast.unparse(node.target) == "COMMANDS")
    assert names is not None
    return [f"astm_fast.cli.{name.replace('-', '_')}" for name in ast.literal_eval(names)]


def why_left_out(module: str) -> str | None:
    try:
        needed_by(module)
    except LacksLibrary as error:
        return str(error)
    return None


def needed_by(*entry_points: str) -> set[str]:
    """These modules, and all that they can import of astm_fast, at the top or in a function."""
    found: set[str] = set()
    chains = [[module] for module in entry_points]
    for chain in chains:  # which grows
        module = chain[-1]
        library = module.partition(".")[0]
        if library not in {"astm_fast", *LIBRARIES, *sys.stdlib_module_names}:
            raise LacksLibrary(f"{' imports '.join(chain)}, which the runtime lacks")
        if library == "astm_fast" and module not in found:
            found.add(module)
            package = module.rpartition(".")[0] or module
            chains += ([*chain, other] for other in (package, *_all_imports(_parsed(module))))
    return found


@cache
def source_file(module: str) -> Path | None:
    path = ROOT.joinpath(*module.split("."))
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if _exists(file)), None)


def _exists(file: Path) -> bool:
    """In this letter case, also on macOS: `Camera` is a class beside camera.py."""
    return file.is_file() and file.name in (other.name for other in file.parent.iterdir())


@cache
def _parsed(module: str) -> ast.Module:
    file = source_file(module)
    return ast.parse(file.read_bytes() if file else "")  # a compiled module imports nothing


@cache
def _all_imports(tree: ast.Module) -> list[str]:
    return list(dict.fromkeys(_imports(tree)))


def _is_for_types(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")


def _imports(node: ast.AST) -> Iterator[str]:
    """What `node` imports, unless only for types. A string "astm_fast.module:name" counts as an import."""
    if isinstance(node, ast.Constant) and re.fullmatch(r"astm_fast[\w.]*:\w+", str(node.value)):
        yield from _one_name(*str(node.value).split(":"))
    elif isinstance(node, ast.Import):
        for alias in node.names:
            yield from _whole(alias.name)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield from _one_name(str(node.module), alias.name)
    elif not _is_for_types(node):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _one_name(module: str, name: str) -> list[str]:
    if source_file(f"{module}.{name}"):
        return _whole(f"{module}.{name}")
    home = _lazy_names(module).get(name)
    return [module, *(_one_name(home, name) if home else [])]


def _whole(module: str) -> list[str]:
    """Whoever holds a package itself can ask it for any of its names."""
    return [module, *_lazy_names(module).values()]


@cache
def _lazy_names(module: str) -> dict[str, str]:
    """The home of each name that a package loads on first use, as it declares them under TYPE_CHECKING."""
    body = _parsed(module).body
    if not any(isinstance(node, ast.FunctionDef) and node.name == "__getattr__" for node in body):
        return {}
    declared = (node for block in filter(_is_for_types, body) for node in ast.walk(block))
    imports = (node for node in declared if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}


if __name__ == "__main__":
    print(*sorted(modules()), sep="\n")
    print(*filter(None, map(why_left_out, commands())), sep="\n", file=sys.stderr)
