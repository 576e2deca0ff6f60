"""Our kernels against their peers on a CPU, in float32. Needs the `peers` extra for the inference runtimes.

The contenders of a case are checked against the first of them, and then timed in turns. Each section replaces
its own CSV file; the table and the chart are then made from all the files. Times are for one clip.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from astm_fast import models, ops
from benchmarks import baseline
from benchmarks.contenders import OURS, REFERENCE, Outputs, Step
from benchmarks.cpu_report import write_report
from benchmarks.measuring import fma_peak, interleaved, peak_memory
from benchmarks.results import RESULTS, append_row, hardware, one_line, versions
from benchmarks.runtimes import ON_OUR_GRAPH, RUNTIMES, RuntimeStep
from benchmarks.single_ops import OpStep, op_cases
from benchmarks.workloads import NTU_SHARE, Case

Row = dict[str, Any]

COLUMNS = (
    *(
        "shape",
        "case",
        "contender",
        "threads",
        "ms",
        "fastest_ms",
        "slowest_ms",
        "calls",
        "gflops",
        "fma_peak",
    ),
    *("peak_mb", "error", "status", "device", "versions"),
)
INFERENCE_PEERS = (
    *("eager", "channels-last", "compile"),
    *(runtime + graph for graph in ("", ON_OUR_GRAPH) for runtime in RUNTIMES),
)
TRAINING_PEERS = ("eager", "channels-last", "compile")


class Function:
    """A contender that is one function of the clips."""

    def __init__(self, function: Callable[[Tensor], Tensor], x: Tensor) -> None:
        self.function, self.x = function, x

    def __call__(self) -> Tensor:
        return self.function(self.x)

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


Contender = Step | RuntimeStep | Function | OpStep


class Comparison:
    """The sections, each of which yields rows."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def case(self, name: str, **fields: Any) -> Case:
        return Case.parse(name, **{"preset": self.options.preset, **fields})

    def race(
        self, case: Case, makers: Mapping[str, Callable[[], Contender]], flops: float = 0
    ) -> Iterator[Row]:
        """Check the contenders against the first, and time those that pass. `flops` are a clip's."""
        setting = {"shape": case.shape, "case": case.name, "threads": torch.get_num_threads()}
        runs, errors, expected = {}, {}, None
        for name, make in makers.items():
            try:
                run = make()
                run.x = case.clips()[0]
                outputs = run.first_outputs()
            except Exception as error:
                if expected is None:
                    raise
                yield setting | {"contender": name, "status": f"failed: {one_line(error)}"}
                continue
            expected = expected or outputs
            found = outputs.errors(expected)
            if outputs.match_in_float32(expected):
                runs[name], errors[name] = run, max(found)
            else:
                yield setting | {"contender": name, "error": max(found), "status": "wrong"}
        if self.options.warm:
            return
        peak = fma_peak(torch.get_num_threads()) if flops else 0.0
        for name, seconds in interleaved(runs, self.options.rounds, self.options.turn).items():
            times = [1e3 * value / case.batch for value in seconds]
            row = {"ms": statistics.median(times), "fastest_ms": min(times), "slowest_ms": max(times)}
            if flops:
                row |= {"gflops": 1e-6 * flops / row["ms"], "fma_peak": peak}
            yield (
                setting
                | row
                | {"contender": name, "calls": len(times), "error": errors[name], "status": "ok"}
            )

    def against(self, peers: Sequence[str], case: Case, shares: Sequence[float] = (1.0,)) -> Iterator[Row]:
        """Our model against `peers`, for each share of clips with a second person."""
        pair = case.models()

        @functools.cache
        def contender(name: str) -> Contender:
            kind = RuntimeStep if name.startswith(tuple(RUNTIMES)) else Step
            return kind(name, case, pair)

        names = [peers[0], *(name for name in peers[1:] if name not in self.options.without)]
        names += OURS[:1] if case.training else OURS
        flops = models.count_flops(pair[0], case.frames) * (3 if case.training else 1)
        for share in shares:
            makers = {name: functools.partial(contender, name) for name in names}
            yield from self.race(case.but(second_person=share), makers, flops if share == 1 else 0)
        torch.compiler.reset()

    def inference(self) -> Iterator[Row]:
        for name in ("infer-1", "infer-16"):
            yield from self.against(INFERENCE_PEERS, self.case(name), (1.0, NTU_SHARE))

    def training(self) -> Iterator[Row]:
        yield from self.against(TRAINING_PEERS, self.case("train-16"), (1.0, NTU_SHARE))

    def memory(self) -> Iterator[Row]:
        case = self.case("train-16")
        for name in ("eager", "ours"):
            row = {
                "shape": case.shape,
                "case": case.name,
                "contender": name,
                "threads": torch.get_num_threads(),
            }
            yield row | {"peak_mb": peak_memory(name, case), "status": "ok"}

    def threads(self) -> Iterator[Row]:
        most = torch.get_num_threads()
        counts = {"1 thread": 1} | {
            f"{n} threads": n for n in range(2, most + 1) if n == most or n & n - 1 == 0
        }
        for case in map(self.case, ("infer-1", "infer-16", "train-16")):
            makers = {name: functools.partial(OnThreads, case, count) for name, count in counts.items()}
            yield from (row | {"threads": counts[row["contender"]]} for row in self.race(case, makers))

    def agcn(self) -> Iterator[Row]:
        for model in ("agcn", "mb-agcn"):
            for name, frames in (("infer-4", 64), ("train-4", 64), ("infer-1", 300), ("train-1", 300)):
                yield from self.against(["eager"], self.case(name, model=model, frames=frames))

    def features(self) -> Iterator[Row]:
        streams = ["joint9", "bone9", "motion9"]
        for frames in (64, 300):
            case = self.case("infer-32", model="features", preset="+".join(streams), frames=frames)
            makers = {}
            for name, function in (
                ("eager", baseline.high_order_features),
                ("ours", ops.high_order_features),
            ):
                bound = functools.partial(lambda f, layout, x: f(x, layout, streams), function, case.layout)
                makers[name] = functools.partial(Function, bound, case.clips()[0])
            yield from self.race(case, makers)

    def ops(self) -> Iterator[Row]:
        for case in op_cases():
            backends = {REFERENCE: REFERENCE, "ours": "cpu"}
            yield from self.race(
                case, {name: functools.partial(OpStep, case, b) for name, b in backends.items()}
            )

    def wide(self) -> Iterator[Row]:
        """Shapes that the kernels were not tuned on, each a change from four short clips of a small model."""
        changes: list[dict[str, Any]] = [
            *({"joints": joints} for joints in (17, 20, 33, 50)),
            *({"frames": frames, "batch": 2} for frames in (13, 30, 100, 300)),
            *({"batch": batch, "frames": 13, "widths": (32, 64)} for batch in (1, 25, 256)),
            {"widths": (48, 48, 96, 96)},
            {"dims": 2, "joints": 17},
            *({"model": model} for model in models.list_models()),
            *({"model": model, "preset": "paper", "batch": 1} for model in models.list_models()),
            {"preset": "light", "batch": 1},
        ]
        for change in changes:
            for name in ("infer-4", "train-4"):
                yield from self.against(
                    [REFERENCE], Case.parse(name, preset="small", frames=32).but(**change)
                )


SECTIONS = ("inference", "training", "memory", "threads", "agcn", "features", "ops", "wide")


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--sections", nargs="*", default=SECTIONS, choices=SECTIONS, help="none only redraws the report")
    add("--without", nargs="+", default=[], choices=INFERENCE_PEERS[1:], help="peers to leave out")
    add("--preset", default="paper", help="of the models, outside the wide section")
    add("--threads", type=int, default=torch.get_num_threads(), help="for every contender")
    add("--rounds", type=int, default=3, help="turns for each contender")
    add("--turn", type=float, default=0.15, help="the least seconds of a turn")
    add("--warm", action="store_true", help="only export, compile and check, which fills the caches")
    add("--output", type=Path, default=RESULTS / "cpu", help="the folder for tables and chart")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    """Returns 0 if every contender ran and gave the right outputs."""
    options = parse_options(arguments)
    torch.set_num_threads(options.threads)
    machine = {"device": hardware("cpu"), "versions": versions(*RUNTIMES)}
    comparison, faults = Comparison(options), 0
    for section in options.sections:
        if options.warm and section not in ("inference", "training"):
            continue
        path = options.output / f"{section}.csv"
        for i, row in enumerate(getattr(comparison, section)()):
            figures = "".join(f"{row[key]:9.4g} {key}" for key in ("ms", "peak_mb") if key in row)
            print(
                f"{row['shape']}  {row['case']:<13} {row['contender']:<22}{figures} {row['status']}",
                flush=True,
            )
            faults += row["status"] != "ok"
            if not options.warm:
                if i == 0:
                    path.unlink(missing_ok=True)
                append_row(path, COLUMNS, row | machine)
    if not options.warm:
        print(f"wrote {write_report(options.output)}")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
