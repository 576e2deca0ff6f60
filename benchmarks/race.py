"""One race on a CPU: the contenders' outputs are checked, and those that pass are timed in turns."""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from benchmarks.contenders import Outputs
from benchmarks.measuring import interleaved
from benchmarks.results import RESULTS, one_line
from benchmarks.workloads import Case

Row = dict[str, Any]

COLUMNS = (
    *("shape", "case", "contender", "precision", "threads", "ms", "fastest_ms", "slowest_ms", "calls"),
    *("gflops", "peak_gflops", "peak_mb", "error", "status", "device", "versions"),
)
# A peer that is this much slower than another of its precision gets no more turns after its second.
OUT_OF_REACH = 1.5
# Random weights amplify rounding far more than trained ones, so this only stops a broken model.
INT8_ERROR = 0.8


class Contender(Protocol):
    def __call__(self) -> object: ...
    def first_outputs(self) -> Outputs: ...


class Entry(NamedTuple):
    """A contender on a case. `precision` is "float32", "any" if it may use a narrower float, or "int8"."""

    name: str
    case: Case
    make: Callable[[], Contender]
    precision: str = "float32"
    timed: bool = True

    def row(self, **fields: Any) -> Row:
        setting = {"shape": self.case.shape, "case": self.case.name, "threads": torch.get_num_threads()}
        return setting | {"contender": self.name, "precision": self.precision} | fields


class Judge:
    """The first entry on a case gives its expected outputs.

    The first entry of any precision shows what errors a narrower float brings, and the others may have three
    times those.
    """

    def __init__(self) -> None:
        self.expected: dict[Case, Outputs] = {}
        self.narrow_errors: list[float] = []

    def verdict(self, entry: Entry, outputs: Outputs) -> tuple[bool, float]:
        """Whether the outputs are right, and their largest relative error."""
        expected = self.expected.setdefault(entry.case, outputs)
        errors = outputs.errors(expected)
        if entry.precision == "float32":
            return outputs.match_in_float32(expected), max(errors)
        if entry.precision == "int8":
            return max(errors) <= INT8_ERROR, max(errors)
        self.narrow_errors = self.narrow_errors or errors
        pairs = zip(errors, self.narrow_errors, strict=True)
        return all(error <= 3 * usual + 1e-3 < torch.inf for error, usual in pairs), max(errors)


def race(entries: Sequence[Entry], rounds: int, turn: float) -> Iterator[Row]:
    """A row for each entry that fails and each that is timed."""
    judge, runs, errors = Judge(), {}, {}
    for entry in entries:
        try:
            run = entry.make()
            outputs = run.first_outputs()
        except Exception as error:
            if entry.case not in judge.expected:
                raise
            yield entry.row(status=f"failed: {one_line(error)}")
            continue
        right, errors[entry] = judge.verdict(entry, outputs)
        if not right:
            yield entry.row(error=errors[entry], status="wrong")
        elif entry.timed:
            runs[entry] = run
    trials = min(rounds, 2)  # one disturbed turn must not rule a peer out
    seconds = interleaved(runs, trials, turn)
    later = interleaved({entry: runs[entry] for entry in _in_reach(seconds)}, rounds - trials, turn)
    for entry, first in seconds.items():
        times = [1e3 * value / entry.case.batch for value in first + later.get(entry, [])]
        spread = {"fastest_ms": min(times), "slowest_ms": max(times), "calls": len(times)}
        yield entry.row(ms=statistics.median(times), **spread, error=errors[entry], status="ok")


def is_ours(name: str) -> bool:
    return name.startswith("ours")


def _in_reach(seconds: dict[Entry, list[float]]) -> Iterator[Entry]:
    peers = {entry: min(times) for entry, times in seconds.items() if not is_ours(entry.name)}
    for entry in seconds:
        rivals = [time for other, time in peers.items() if other.precision == entry.precision]
        if entry not in peers or peers[entry] <= OUT_OF_REACH * min(rivals):
            yield entry


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """With the options of every command that races."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--threads", type=int, default=torch.get_num_threads(), help="for every contender")
    add("--rounds", type=int, default=5, help="turns for each contender")
    add("--turn", type=float, default=0.15, help="the least seconds of a turn")
    add("--output", type=Path, default=RESULTS / "cpu", help="the folder for the results")
    return parser


def show(row: Row) -> None:
    figures = "".join(f"{row[key]:10.4g} {key}" for key in ("ms", "peak_mb", "error") if key in row)
    print(f"{row['shape']}  {row['case']:<13} {row['contender']:<19}{figures}  {row['status']}", flush=True)
