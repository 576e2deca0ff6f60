"""Our kernels against the baseline on a GPU: time and peak memory, with and without a CUDA graph.

Contenders that compile anything are first rehearsed, each in a process of its own and all at once. That fills
the compilers' caches, and keeps a contender that crashes out of the process that then times them all.
"""

import argparse
import contextlib
import gc
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import astm_fast
from benchmarks.contenders import OURS, PYTORCH_PEERS, Outputs, Step
from benchmarks.results import RESULTS, append_row, hardware, one_line, read_rows, versions
from benchmarks.workloads import Case

Row = dict[str, Any]

COLUMNS = (
    *("shape", "case", "dtype", "contender", "cuda_graph", "ms", "peak_mb", "logit_error", "gradient_error"),
    *("status", "device", "versions"),
)
ROUNDS = 5  # of timing, whose median counts; a judgement
ALLOWED_ERROR = 2  # times that of the eager baseline at the same precision; a judgement


class Bench:
    """One case on one device. The float32 baseline says what the outputs should be."""

    def __init__(self, case: Case, options: argparse.Namespace) -> None:
        self.case, self.device, self.seconds = case, options.device, options.seconds
        self.dtype, self.gpu = getattr(torch, options.dtype), options.device != "cpu"
        self.models = case.models()
        # cuDNN keeps its plans apart by `deterministic`, so the timed runs do not inherit these untuned ones.
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            self.expected = self.eager_outputs(torch.float32)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            rounding = self.eager_outputs(self.dtype).errors(self.expected)
        self.allowed = [ALLOWED_ERROR * error + 1e-3 for error in rounding]

    def is_right(self, outputs: Outputs) -> bool:
        """In float32 the baseline is its own reference, so its error of 0 says nothing about rounding."""
        pairs = zip(outputs.errors(self.expected), self.allowed, strict=True)
        return outputs.match_in_float32(self.expected) or all(error <= limit for error, limit in pairs)

    def eager_outputs(self, dtype: torch.dtype) -> Outputs:
        return Step("eager", self.case, self.models, self.device, dtype).first_outputs()

    def measure(self, contender: str, graphs: list[bool]) -> Iterator[Row]:
        """A row for each of `graphs`. Memory counts the weights, the optimiser and the batch."""
        # Our only convolutions are those of the first-use check, where a search would waste time.
        torch.backends.cudnn.benchmark = contender not in OURS
        held = self.release_memory()
        step = Step(contender, self.case, self.models, self.device, self.dtype)
        for graphed in graphs:
            # Capture needs warm-up on its own stream; cuDNN's search must be over before memory is counted.
            with self.side_stream() if graphed else contextlib.nullcontext():
                for _ in range(3):
                    step()
                self.release_memory()
                run = captured(step) if graphed else step
                run()
                peak = torch.cuda.max_memory_allocated() - held if self.gpu else math.nan
                step.rewind()
                outputs = step.outputs(run())
                errors, right = outputs.errors(self.expected), self.is_right(outputs)
                row = dict(zip(("logit_error", "gradient_error"), errors, strict=False))
                yield row | {
                    "ms": self.time(run),
                    "peak_mb": peak / 1e6,
                    "status": "ok" if right else "wrong",
                }

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
        torch.cuda.synchronize()

    def release_memory(self) -> int:
        """Free what earlier steps left behind and start a new peak. Returns the bytes that are still held."""
        gc.collect()
        if not self.gpu:
            return 0
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()

    def time(self, run: Callable[[], Tensor]) -> float:
        """Milliseconds a step: the median of several rounds of steps, queued back to back."""

        def seconds_a_step(steps: int) -> float:
            start = time.perf_counter()
            for _ in range(steps):
                run()
            if self.gpu:
                torch.cuda.synchronize()
            return (time.perf_counter() - start) / steps

        steps = max(1, round(self.seconds / ROUNDS / seconds_a_step(2)))
        return 1e3 * statistics.median(seconds_a_step(steps) for _ in range(ROUNDS))


def captured(step: Step) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def contenders_of(case: Case, options: argparse.Namespace) -> list[str]:
    return [name for name in options.contenders if not (case.training and name == "ours-frozen")]


def rehearse(cases: list[Case], options: argparse.Namespace) -> dict[tuple[str, str], list[str]]:
    """For each case and contender that compiles, the status of each row that its rehearsal reached."""
    shared = [
        f"--{name}={getattr(options, name)}" for name in ("model", "preset", "frames", "dtype", "device")
    ]
    command = [sys.executable, "-m", "benchmarks.gpu_comparison", *shared, "--seconds=0", "--rehearsal=skip"]
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "8", **os.environ, "OMP_NUM_THREADS": "2"}
    jobs = [
        (case.name, name)
        for case in cases
        for name in contenders_of(case, options)
        if name.startswith(("ours", "compile"))
    ]
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        files = {job: Path(folder, f"{'.'.join(job)}.csv") for job in jobs}
        processes = {
            job: subprocess.Popen(
                [*command, f"--cases={job[0]}", f"--contenders={job[1]}", f"--output={file}"],
                env=environment,
                stdout=subprocess.DEVNULL,
            )
            for job, file in files.items()
        }
        for job, process in processes.items():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, start + options.rehearsal_limit - time.monotonic()))
            process.kill()
            print(f"rehearsed {' '.join(job)}: exit {process.wait()} by {time.monotonic() - start:.0f} s")
        return {job: [row["status"] for row in read_rows(file)] for job, file in files.items()}


def rows_of(bench: Bench, contender: str, rehearsed: list[str] | None) -> Iterator[Row]:
    """A row without and a row with a CUDA graph. A failure is a row too, and ends this contender's turn."""
    graphs = [False, True] if bench.gpu else [False]
    sound = len(graphs) if rehearsed is None else sum(status in ("ok", "wrong") for status in rehearsed)
    failure = [*(rehearsed or [])[sound:], "failed: its rehearsal did not finish"][0]
    done = 0
    try:
        for row in bench.measure(contender, graphs[:sound]) if sound else ():
            yield row | {"cuda_graph": graphs[done]}
            done += 1
    except Exception as error:
        traceback.print_exc()
        failure = f"failed: {one_line(error)}"
    torch.compiler.reset()
    yield from ({"cuda_graph": graphed, "status": failure} for graphed in graphs[done:])


def label(row: Row) -> str:
    return row["contender"] + " + graph" * row["cuda_graph"]


def describe(row: Row) -> str:
    text = f"{row['case']:<14} {label(row):<30}"
    if "ms" in row:
        errors = " ".join(f"{row[key]:.1e}" for key in ("logit_error", "gradient_error") if key in row)
        text += f"{row['ms']:9.3f} ms {row['peak_mb']:8.0f} MB   error {errors}  "
    return f"{text} {row['status']}"


def compare(
    case: Case, options: argparse.Namespace, rehearsed: dict[tuple[str, str], list[str]]
) -> list[Row]:
    bench, rows = Bench(case, options), []
    setting = {"shape": case.shape, "case": case.name, "dtype": options.dtype}
    setting |= {"device": hardware(options.device), "versions": versions("triton")}
    for contender in contenders_of(case, options):
        for row in rows_of(bench, contender, rehearsed.get((case.name, contender))):
            rows.append(row | setting | {"contender": contender})
            append_row(options.output, COLUMNS, rows[-1])
            print(describe(rows[-1]), flush=True)
    print(*(f"{case.name:<14} {line}" for line in speed_ups(rows)), sep="\n", flush=True)
    return rows


def speed_ups(rows: list[Row]) -> list[str]:
    """If every peer ran: each of our rows against the fastest, and the plain model against eager."""
    peers = [row for row in rows if row["contender"] in PYTORCH_PEERS]
    missing = [name for name in PYTORCH_PEERS if all(row["contender"] != name for row in peers)]
    missing += [label(row) for row in peers if row["status"] != "ok"]
    if missing:
        return [f"no speed-up is given, because these have no valid time: {', '.join(missing)}"]
    best = min(peers, key=lambda row: row["ms"])
    eager = next(row for row in peers if label(row) == "eager")
    ours = [row for row in rows if row["contender"] in OURS and row["status"] == "ok"]
    lines = [f"{label(row)} is {best['ms'] / row['ms']:.2f}x the fastest peer, {label(best)}" for row in ours]
    return lines + [f"ours is {eager['ms'] / row['ms']:.2f}x eager" for row in ours if label(row) == "ours"]


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, everyone = parser.add_argument, [*OURS, *PYTORCH_PEERS]
    add("--cases", nargs="+", default=["train-32", "infer-1", "infer-256"], help="-ntu: NTU's share of pairs")
    add("--contenders", nargs="+", default=everyone, choices=everyone, help="who runs")
    add("--model", default="astmnet", choices=astm_fast.models.PRESETS, help="the model")
    add("--preset", default="paper", help="its size")
    add("--frames", type=int, default=64, help="of a clip")
    add("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"], help="of autocast")
    add("--device", default="cuda", choices=["cuda", "cpu"], help="cpu only tries the script out")
    add("--seconds", type=float, default=0.5, help="of timing for each row")
    add(
        "--rehearsal", default="first", choices=["first", "only", "skip"], help="skip it once caches are warm"
    )
    add(
        "--rehearsal-limit", type=float, default=300, help="seconds, after which a contender counts as failed"
    )
    add("--output", type=Path, default=RESULTS / "gpu.csv", help="rows are appended")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    return options


def main(arguments: list[str] | None = None) -> int:
    """Returns 0 if every row was measured with the right outputs."""
    options = parse_options(arguments)
    shape = {"model": options.model, "preset": options.preset, "frames": options.frames}
    cases = [Case.parse(name, **shape) for name in options.cases]
    rehearsed = {} if options.rehearsal == "skip" else rehearse(cases, options)
    if options.rehearsal == "only":
        print(*(f"{' '.join(job)}: {statuses}" for job, statuses in rehearsed.items()), sep="\n")
        return int(any(set(statuses) != {"ok"} for statuses in rehearsed.values()))
    print(f"{hardware(options.device)}; {versions('triton')}; {cases[0].shape}, {options.dtype}", flush=True)
    rows = [row for case in cases for row in compare(case, options, rehearsed)]
    return int(any(row["status"] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
