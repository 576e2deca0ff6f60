"""Our fastest precision against that of OpenVINO with NNCF and of ONNX Runtime with its quantiser.

Needs the `peers` extra. Each model and case replaces its earlier results as soon as it is done.
"""

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence

import torch

from astm_fast.backends import cpu
from astm_fast.models import count_flops
from benchmarks.contenders import Step
from benchmarks.cpu_report import CASES, MODELS, PEER_NAMES, ms, page_for, write_between
from benchmarks.measuring import multiplier_peak
from benchmarks.race import COLUMNS, Entry, Row, is_ours, new_parser, race, show
from benchmarks.results import hardware, markdown, number, read_rows, replace_rows, versions
from benchmarks.runtimes import RuntimeStep
from benchmarks.workloads import NTU_SHARE, Case

FILE, MARK = "int8.csv", "<!-- written by benchmarks.int8_comparison -->"
COMPARED, INFERENCE = ("astmnet", "ctrgcn", "stgcnpp", "agcn"), ("infer-1", "infer-16")
SETTINGS = {"native": "All instructions", "avx2": "Held to AVX2"}
# ONNX Runtime cannot be held to AVX2, where OpenVINO has no narrower float.
PEERS = {
    "native": (
        "openvino-default",
        "openvino-int8",
        "openvino-default-int8",
        "onnxruntime",
        "onnxruntime-int8",
    ),
    "avx2": ("openvino", "openvino-int8"),
}
DTYPES = {"": torch.float32, "-bf16": torch.bfloat16, "-int8": torch.int8}


def precision_of(name: str) -> str:
    return "int8" if name.endswith("-int8") else "any" if name.endswith(("-bf16", "-default")) else "float32"


def entries(case: Case, setting: str) -> Iterator[Entry]:
    models, at_ntu_share = case.models(), case.but(second_person=NTU_SHARE)
    for own in (case, at_ntu_share):
        yield Entry("eager", own, functools.partial(Step, "eager", own, models), timed=False)
    for name in PEERS[setting]:
        yield Entry(name, case, functools.partial(RuntimeStep, name, case, models), precision_of(name))
    for suffix, dtype in DTYPES.items():
        if dtype != torch.bfloat16 or cpu.has_bfloat16():
            name, make = (
                f"ours-frozen{suffix}",
                functools.partial(Step, "ours-frozen", models=models, dtype=dtype),
            )
            for own in (case, at_ntu_share) if dtype == torch.int8 else (case,):
                yield Entry(name, own, functools.partial(make, own), precision_of(name))


def compare(case: Case, options: argparse.Namespace) -> Iterator[Row]:
    flops = count_flops(case.models()[0], case.frames)
    for row in race(list(entries(case, options.setting)), options.rounds, options.turn):
        if "ms" in row and (row["contender"], row["case"]) == ("ours-frozen-int8", case.name):
            peak = multiplier_peak(
                options.threads, "int8", "haswell" if options.setting == "avx2" else "native"
            )
            row |= {"gflops": 1e-6 * flops / row["ms"], "peak_gflops": peak}
        yield row


def cells(rows: Sequence[dict[str, str]]) -> list[str]:
    """Those of one model and case."""
    timed = [row for row in rows if row["ms"]]
    peer = min((row for row in timed if not is_ours(row["contender"])), key=ms)
    ours, at_ntu_share = (row for row in timed if row["contender"] == "ours-frozen-int8")
    in_float = min((row for row in timed if is_ours(row["contender"]) and row["precision"] != "int8"), key=ms)
    precision = {"int8": "INT8", "any": "bfloat16"}.get(peer["precision"], "float32")
    return [
        MODELS[ours["model"]],
        number(ms(in_float)),
        number(ms(ours)),
        f"{number(ms(peer))} {PEER_NAMES[peer['contender'].partition('-')[0]]}, {precision}",
        f"**{ms(peer) / ms(ours):.2f}x**",
        f"{ms(peer) / ms(at_ntu_share):.2f}x",
        *(f"{float(row['error']):.1%}" for row in (ours, peer)),
        f"{float(ours['gflops']) / float(ours['peak_gflops']):.0%}",
    ]


def report(rows: Sequence[dict[str, str]]) -> list[str]:
    columns = ["ms a clip", "ours, fastest float", "ours, INT8", "fastest peer", "gain", "gain on NTU's mix"]
    columns += ["our error", "its error", "share of the peak"]
    lines, notes = [], []
    for setting, title in SETTINGS.items():
        own = [row for row in rows if row["setting"] == setting]
        for case in dict.fromkeys(row["part"] for row in own):
            lines.append([f"**{title}. {CASES[case]}**", *[""] * (len(columns) - 1)])
            parts = ([row for row in own if (row["part"], row["model"]) == (case, model)] for model in MODELS)
            lines += [cells(part) for part in parts if part]
        if peaks := [float(row["peak_gflops"]) for row in own if row["peak_gflops"]]:
            notes.append(f"{title}: the multipliers' peak in INT8 was {max(peaks):,.0f} Gop/s.")
    notes += dict.fromkeys(f"{row['device']}; {row['threads']} threads; {row['versions']}." for row in rows)
    untimed = (row for row in rows if row["status"] != "ok")
    notes += dict.fromkeys(
        f"Not timed: `{r['contender']}` on {MODELS[r['model']]} ({r['status']})." for r in untimed
    )
    return ["\n".join(markdown(columns, lines)), "\n".join(notes)]


def main(arguments: list[str] | None = None) -> int:
    """Returns 0 if all of ours ran and gave the right outputs."""
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=list(COMPARED), choices=MODELS)
    add("--cases", nargs="*", default=list(INFERENCE), choices=INFERENCE, help="none only redraws the table")
    add("--setting", default="native", choices=SETTINGS, help="avx2 holds both sides to it, without VNNI")
    add("--preset", default="paper", help="of the models")
    add("--warm", action="store_true", help="only export and quantise, which fills the caches")
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    machine = {"device": hardware("cpu"), "versions": versions("onnxruntime", "openvino", "nncf")}
    faults = 0
    with contextlib.ExitStack() as held:
        if options.setting == "avx2":
            os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # OpenVINO reads it when it loads
            held.enter_context(cpu.use_isa("avx2"))
            held.enter_context(cpu.without_dot_product())
        for name in options.cases:
            for model in options.models:
                case = Case.parse(name, model=model, preset=options.preset)
                if options.warm:
                    for entry in entries(case, options.setting):
                        entry.make()
                    continue
                part = {"setting": options.setting, "model": model, "part": name}
                rows = [row | machine | part for row in compare(case, options)]
                for row in rows:
                    show(row)
                    faults += is_ours(row["contender"]) and row["status"] != "ok"
                replace_rows(options.output / FILE, tuple(part), COLUMNS, rows)
    if not (options.warm or faults):
        write_between(page_for(options.output, "int8.md"), MARK, report(read_rows(options.output / FILE)))
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
