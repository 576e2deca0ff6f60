"""Every model against PyTorch, its compiler, ONNX Runtime and OpenVINO on a CPU. Needs the `peers` extra.

Each model and case is a part of its own, which replaces its earlier results as soon as it is done. The table
and the chart are then made from all the parts that there are. Times are for one clip.
"""

import argparse
import functools
import sys
from collections.abc import Iterator

import torch
from torch import nn

from astm_fast.backends.cpu import has_bfloat16
from astm_fast.models import count_flops
from benchmarks.baseline import Baseline
from benchmarks.contenders import Step
from benchmarks.cpu_report import CASES, MODELS, PEERS_FILE, write_report
from benchmarks.measuring import multiplier_peak
from benchmarks.race import COLUMNS, Entry, Row, is_ours, new_parser, race, show
from benchmarks.results import hardware, replace_rows, versions
from benchmarks.runtimes import RUNTIMES, RuntimeStep
from benchmarks.workloads import NTU_SHARE, Case

# The models whose training step is compared, unless others are named.
TRAINED = ("astmnet", "ctrgcn", "stgcnpp", "agcn")
PYTORCH = ("eager", "channels-last", "compile")
PEERS = (*PYTORCH, *(f"{name}-bf16" for name in PYTORCH), "onnxruntime", "openvino", "openvino-default")


def entry(name: str, case: Case, models: tuple[nn.Module, Baseline], timed: bool = True) -> Entry:
    precision = "any" if name.endswith(("-bf16", "-default")) else "float32"
    if name in RUNTIMES and not case.training:
        return Entry(name, case, functools.partial(RuntimeStep, name, case, models), precision)
    dtype = torch.float32 if precision == "float32" else torch.bfloat16
    make = functools.partial(Step, name.removesuffix("-bf16"), case, models, dtype=dtype)
    return Entry(name, case, make, precision, timed)


def entries(case: Case, models: tuple[nn.Module, Baseline], without: list[str]) -> Iterator[Entry]:
    """The peers compute an absent person like any other, so only ours are also timed at NTU's share."""
    at_ntu_share = case.but(second_person=NTU_SHARE)
    yield entry("eager", case, models)
    yield entry("eager", at_ntu_share, models, timed=False)
    yield entry("eager-bf16", case, models, timed=has_bfloat16())
    for name in PEERS:
        suits = name.removesuffix("-bf16") in PYTORCH or not case.training
        runs = has_bfloat16() or not name.endswith("-bf16")
        if suits and runs and not name.startswith("eager") and name not in without:
            yield entry(name, case, models)
    ours = "ours" if case.training else "ours-frozen"
    for name in [ours, f"{ours}-bf16"] if has_bfloat16() else [ours]:
        yield entry(name, case, models)
        yield entry(name, at_ntu_share, models)


def compare(case: Case, options: argparse.Namespace) -> Iterator[Row]:
    models = case.models()
    flops = count_flops(models[0], case.frames) * (3 if case.training else 1)
    for row in race(list(entries(case, models, options.without)), options.rounds, options.turn):
        if "ms" in row and is_ours(row["contender"]) and row["case"] == case.name:
            peak = multiplier_peak(
                options.threads, "float32" if row["precision"] == "float32" else "bfloat16"
            )
            row |= {"gflops": 1e-6 * flops / row["ms"], "peak_gflops": peak}
        yield row
    for name in options.without:
        yield entry(name, case, models).row(status="left out")
    torch.compiler.reset()


def warm(case: Case, options: argparse.Namespace) -> None:
    """Export and compile what the part needs."""
    for found in entries(case, case.models(), options.without):
        if found.name.startswith(("compile", "onnxruntime")):
            found.make()()
            print(f"{case.shape}  {case.name:<13} {found.name} is ready", flush=True)
    torch.compiler.reset()


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, help=f"by default all, and in training {', '.join(TRAINED)}")
    add("--cases", nargs="*", default=list(CASES), choices=CASES, help="none only redraws the report")
    optional = [name for name in PEERS if not name.startswith("eager")]
    add("--without", nargs="+", default=[], choices=optional, help="peers to leave out")
    add("--preset", default="paper", help="of the models")
    add("--warm", action="store_true", help="only export and compile, which fills the caches")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    """Returns 0 if every contender ran and gave the right outputs."""
    options = parse_options(arguments)
    torch.set_num_threads(options.threads)
    machine = {"device": hardware("cpu"), "versions": versions("onnxruntime", "openvino")}
    cases = [
        Case.parse(name, model=model, preset=options.preset)
        for name in options.cases
        for model in options.models or (TRAINED if name.startswith("train") else MODELS)
    ]
    if options.warm:
        for case in cases:
            warm(case, options)
        return 0
    faults = 0
    for case in cases:
        rows = []
        for row in compare(case, options):
            show(row)
            rows.append(row | machine | {"model": case.model, "part": case.name})
            faults += row["status"] not in ("ok", "left out")
        replace_rows(options.output / PEERS_FILE, ("model", "part"), COLUMNS, rows)
    print(f"wrote {write_report(options.output)}")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
