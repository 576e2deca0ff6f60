"""Rows of results, each with the hardware and the versions that it was measured on."""

import contextlib
import csv
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import astm_fast

RESULTS = Path(__file__).parent / "results"
CACHE = Path(
    os.environ.get("ASTM_FAST_BENCHMARK_CACHE") or Path(__file__).parents[1] / "build" / "benchmarks"
)


def hardware(device: str) -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    listing = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"


def versions(*packages: str) -> str:
    """Of Python, this library, PyTorch, and those of `packages` that are installed."""
    found = {
        "python": platform.python_version(),
        "astm-fast": astm_fast.__version__,
        "torch": torch.__version__,
    }
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return ", ".join(f"{name} {version}" for name, version in found.items())


def append_row(path: Path, columns: Sequence[str], row: Mapping[str, Any]) -> None:
    """Add a row at once, so that an interrupted run keeps what it has measured."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow({key: f"{v:.4g}" if isinstance(v, float) else v for key, v in row.items()})


def replace_rows(
    path: Path, keys: Sequence[str], columns: Sequence[str], rows: Sequence[Mapping[str, Any]]
) -> None:
    """The rows take the place of those with the same values of `keys`, which are the first columns."""
    replaced = {tuple(row[key] for key in keys) for row in rows}
    kept = [row for row in read_rows(path) if tuple(row[key] for key in keys) not in replaced]
    unfinished = path.with_suffix(".part")
    unfinished.unlink(missing_ok=True)
    for row in (*kept, *rows):
        append_row(unfinished, (*keys, *columns), row)
    unfinished.replace(path)


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def markdown(columns: Sequence[str], lines: Sequence[Sequence[str]]) -> Iterator[str]:
    """A table, line by line."""
    for cells in (columns, ["---"] * len(columns), *lines):
        yield f"| {' | '.join(cells)} |"


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
