"""More figures of the CPU kernels, in float32: memory, threads, single ops, and untuned shapes.

Each section replaces its own CSV file, and `details.md` is then made from all the files.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from astm_fast import models, ops
from benchmarks import baseline
from benchmarks.contenders import OURS, REFERENCE, Outputs, Step
from benchmarks.measuring import peak_memory
from benchmarks.race import COLUMNS, Entry, Row, new_parser, race, show
from benchmarks.results import append_row, hardware, markdown, number, read_rows, versions
from benchmarks.single_ops import OpStep, op_cases
from benchmarks.workloads import Case

Race = Callable[[Sequence[Entry]], Iterator[Row]]


class Features:
    """A function of the high-order features, on the case's clips."""

    def __init__(self, function: Callable[..., Tensor], case: Case) -> None:
        self.call = functools.partial(function, case.clips()[0], case.layout, case.preset.split("+"))

    def __call__(self) -> Tensor:
        return self.call()

    def first_outputs(self) -> Outputs:
        return Outputs(self())


class OnThreads(Step):
    """Our model on a given number of threads."""

    def __init__(self, case: Case, threads: int) -> None:
        super().__init__("ours", case, case.models())
        self.threads = threads

    def __call__(self) -> Tensor:
        usual = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            return super().__call__()
        finally:
            torch.set_num_threads(usual)


def memory(_: Race) -> Iterator[Row]:
    """Peak training memory, MB"""
    for model in ("astmnet", "ctrgcn", "stgcnpp"):
        case = Case.parse("train-16", model=model)
        setting = {"shape": case.shape, "case": case.name, "threads": torch.get_num_threads()}
        for name in ("eager", "ours"):
            yield setting | {"contender": name, "peak_mb": peak_memory(name, case), "status": "ok"}


def threads(run: Race) -> Iterator[Row]:
    """Threads, ms a clip"""
    most = torch.get_num_threads()
    counts = [n for n in range(1, most + 1) if n == most or n.bit_count() == 1]
    for case in map(Case.parse, ("infer-1", "infer-16", "train-16")):
        yield from run([Entry(f"ours on {n}", case, functools.partial(OnThreads, case, n)) for n in counts])


def features(run: Race) -> Iterator[Row]:
    """High-order features, ms a clip"""
    functions = {"eager": baseline.high_order_features, "ours": ops.high_order_features}
    for frames in (64, 300):
        case = Case.parse("infer-32", model="features", preset="joint9+bone9+motion9", frames=frames)
        yield from run(
            [Entry(name, case, functools.partial(Features, f, case)) for name, f in functions.items()]
        )


def single_ops(run: Race) -> Iterator[Row]:
    """Each op alone, ms a body"""
    backends = {REFERENCE: REFERENCE, "ours": "cpu"}
    for case in op_cases():
        yield from run(
            [Entry(name, case, functools.partial(OpStep, case, b)) for name, b in backends.items()]
        )


def wide(run: Race) -> Iterator[Row]:
    """Untuned shapes, ms a clip"""
    # Each is a change from four short clips of a small model.
    changes: list[dict[str, Any]] = [
        *({"joints": joints} for joints in (17, 20, 33, 50)),
        *({"frames": frames, "batch": 2} for frames in (13, 30, 100, 300)),
        *({"batch": batch, "frames": 13, "widths": (32, 64)} for batch in (1, 25, 256)),
        {"widths": (48, 48, 96, 96)},
        {"dims": 2, "joints": 17},
        *({"model": model} for model in models.PRESETS),
        *({"model": model, "preset": "paper", "batch": 1} for model in models.PRESETS),
        {"preset": "light", "batch": 1},
        {"model": "ctrgcn", "joints": 50},
        {"model": "agcn", "preset": "paper", "frames": 300, "batch": 1},
    ]
    for change, name in itertools.product(changes, ("infer-4", "train-4")):
        case = Case.parse(name, preset="small", frames=32).but(**change)
        pair, names = case.models(), (REFERENCE, *(OURS[:1] if case.training else OURS))
        yield from run([Entry(name, case, functools.partial(Step, name, case, pair)) for name in names])


SECTIONS = {"memory": memory, "threads": threads, "features": features, "ops": single_ops, "wide": wide}


def section_text(heading: str | None, rows: list[dict[str, str]]) -> str:
    """A line for each case. Its gain is the first contender's figure over the last one's."""
    names, lines = list(dict.fromkeys(row["contender"] for row in rows)), []
    for key, group in itertools.groupby(rows, lambda row: (row["shape"], row["case"])):
        found = list(group)
        values = {
            row["contender"]: float(row["ms"] or row["peak_mb"]) for row in found if row["status"] == "ok"
        }
        cells = {row["contender"]: "failed" for row in found} | {
            name: number(it) for name, it in values.items()
        }
        figures = list(values.values())
        gain = f"{figures[0] / figures[-1]:.2f}x" if len(values) == len(found) else ""
        lines.append([*key, *(cells.get(name, "") for name in names), gain])
    threads = max(int(row["threads"]) for row in rows)
    machine = f"{rows[0]['device']}; {threads} threads; {rows[0]['versions']}."
    return "\n".join([f"## {heading}", "", *markdown(["shape", "case", *names, "gain"], lines), "", machine])


def write_details(folder: Path) -> Path:
    parts = ["# Details of the CPU kernels", "Written by `python -m benchmarks.cpu_details`."]
    for name, section in SECTIONS.items():
        if rows := read_rows(folder / f"{name}.csv"):
            parts.append(section_text(section.__doc__, rows))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "details.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return folder / "details.md"


def main(arguments: list[str] | None = None) -> int:
    """Returns 0 if every contender ran and gave the right outputs."""
    parser = new_parser(__doc__)
    parser.add_argument("--sections", nargs="*", default=list(SECTIONS), choices=SECTIONS, help="to measure")
    parser.set_defaults(rounds=3)
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    machine, faults = {"device": hardware("cpu"), "versions": versions()}, 0
    for name in options.sections:
        path = options.output / f"{name}.csv"
        for index, row in enumerate(
            SECTIONS[name](lambda entries: race(entries, options.rounds, options.turn))
        ):
            show(row)
            faults += row["status"] != "ok"
            if index == 0:
                path.unlink(missing_ok=True)
            append_row(path, COLUMNS, row | machine)
    print(f"wrote {write_details(options.output)}")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
