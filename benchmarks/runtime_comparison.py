"""For docs/results/speed.md: size, first answer, peak memory and a later `predict`. Needs Linux.

    python -m benchmarks.runtime_comparison RUN ASTM ONNX CLIP.npy --runtime VENV --onnxruntime VENV

Each VENV is a clean environment with only that package. The full package is this Python's. Contenders take
turns, each time in a new process, and nothing is printed unless all give the full package's probabilities.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

# What the runtime promises, and what `astm-fast export` allows a graph.
TOLERANCE, ONNX_TOLERANCE = 1e-4, 1e-3
INSTALLERS = ("pip", "setuptools", "pkg_resources", "_distutils_hack")

# Each defines `predict`, for the model sys.argv[1] and the points (T, V, C) in sys.argv[2].
NUMPY = "predict = lambda: points[0, 0]"
OURS = """
import astm_fast
recognizer = astm_fast.Recognizer.load(sys.argv[1])
predict = lambda: recognizer.predict(points).probabilities
"""
ONNX_RUNTIME = """
import onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
people = numpy.zeros((1, session.get_inputs()[0].shape[1], *points.shape), numpy.float32)
people[0, 0] = points
predict = lambda: session.run(["probabilities"], {"points": people})[0][0]
"""
PROBE = """
import sys, time, numpy
points = numpy.load(sys.argv[2])
{contender}
print(predict().tolist(), flush=True)
cpu, times = time.process_time(), []
while sum(times) < 0.4 and len(times) < 500:
    start = time.perf_counter()
    predict()
    times.append(time.perf_counter() - start)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(cpu, int(peak) * 1024, sorted(times)[len(times) // 2])
"""


class Contender(NamedTuple):
    """`code` is run on `model` by `python`, which starts in `folder` and imports from there first."""

    python: Path
    code: str
    model: Path
    folder: Path


class Figures(NamedTuple):
    """In seconds and bytes. `first_cpu` is the processor time of all threads, up to the first answer."""

    first: float
    first_cpu: float
    peak: float
    later: float


def measure(contender: Contender, clip: Path) -> tuple[list[float], Figures]:
    """The probabilities and the figures of one new process."""
    command = [contender.python, "-c", PROBE.format(contender=contender.code), contender.model, clip]
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=contender.folder, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        answer, first = process.stdout.readline(), time.perf_counter() - start
        rest = process.stdout.read()
    if process.returncode:
        sys.exit(f"{contender.python} failed on {contender.model}")
    return json.loads(answer), Figures(first, *map(float, rest.split()))


def command_seconds(environment: Path, model: Path, clip: Path) -> float:
    start = time.perf_counter()
    subprocess.run([environment / "bin/astm-fast", "predict", model, clip], check=True, capture_output=True)
    return time.perf_counter() - start


def installed_bytes(environment: Path) -> int:
    """The files' sizes, with their bytecode, but without the installers that a new environment has anyway."""
    entries = environment.glob("lib/python*/site-packages/*")
    ours = [entry for entry in entries if entry.name.partition("-")[0] not in INSTALLERS]
    return sum(file.stat().st_size for entry in ours for file in (entry, *entry.rglob("*")) if file.is_file())


def check(name: str, found: list[float], expected: list[float], tolerance: float) -> None:
    if not all(abs(one - other) <= tolerance for one, other in zip(found, expected, strict=True)):
        sys.exit(f"{name} answers {found}, and the full package {expected}")


def print_table(figures: dict[str, Figures], sizes: dict[str, int]) -> None:
    print("| | installed | first answer | its processor time | peak memory | a later `predict` |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (first, first_cpu, peak, later) in figures.items():
        size = f"{sizes[name] / 1e6:.0f} MB" if name in sizes else ""
        predict = "" if name == "NumPy alone" else f"{later * 1e3:.2f} ms"
        print(f"| {name} | {size} | {first:.2f} s | {first_cpu:.2f} s | {peak / 1e6:.0f} MB | {predict} |")


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("run", "astm", "onnx", "clip"):
        parser.add_argument(name, type=path)
    for name in ("--runtime", "--onnxruntime"):
        parser.add_argument(name, type=path, required=True, metavar="VENV")
    earlier = "a built checkout of an earlier release, and a run of the same shape that it opens"
    parser.add_argument("--earlier", type=path, nargs=2, metavar=("CHECKOUT", "RUN"), help=earlier)
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def main() -> None:
    args, python = parse_arguments(), Path(sys.executable)
    os.environ.pop("PYTHONPATH", None)  # it could hide an installed package
    contenders = {
        "full package": Contender(python, OURS, args.run, Path.cwd()),
        "runtime": Contender(args.runtime / "bin/python", OURS, args.astm, args.runtime),
        "ONNX Runtime": Contender(args.onnxruntime / "bin/python", ONNX_RUNTIME, args.onnx, args.onnxruntime),
        "NumPy alone": Contender(args.runtime / "bin/python", NUMPY, args.astm, args.runtime),
    }
    if args.earlier:
        contenders["earlier release"] = Contender(python, OURS, args.earlier[1], args.earlier[0])
    rounds, commands = [], []
    for _ in range(args.rounds):
        rounds.append({name: measure(contender, args.clip) for name, contender in contenders.items()})
        for name, tolerance in ("runtime", TOLERANCE), ("ONNX Runtime", ONNX_TOLERANCE):
            check(name, rounds[-1][name][0], rounds[-1]["full package"][0], tolerance)
        commands.append(command_seconds(args.runtime, args.astm, args.clip))

    def medians(name: str) -> Figures:
        return Figures(*map(median, zip(*(measured[name][1] for measured in rounds), strict=True)))

    sizes = {"runtime": installed_bytes(args.runtime), "ONNX Runtime": installed_bytes(args.onnxruntime)}
    print_table({name: medians(name) for name in contenders}, sizes)
    print(f"\n`astm-fast predict` in the runtime, from start to exit: {median(commands):.2f} s")


if __name__ == "__main__":
    main()
