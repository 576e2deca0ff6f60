"""The accuracy tables of docs/results/accuracy.md, through the real commands.

    python -m benchmarks.experiments ROOT --jobs 2 [--only defaults,nw-ucla-best] [--flags "--epochs 60"]

ROOT has a folder for each data set, as benchmarks/README.md describes. Each finished run is appended to the
results file at once, and is not run again. Without ROOT the script only prints the table of that file.
The seconds are those of the whole `train` command, with its report.
"""

import argparse
import hashlib
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.data_sets import folder_of

Row = dict[str, Any]
STREAMS = ("joint", "bone", "joint_motion", "bone_motion")
# Naming the size gives one model, with the paper's head.
ONE = "--preset shallow"


class Experiment(NamedTuple):
    """`flags` go to `train`. Each of `evaluations` is a further row, from those flags to `evaluate`.

    A `peer` is MiniRocket in place of `train`.
    """

    title: str
    flags: str = ""
    data: str = "nw_ucla"
    seeds: int = 1
    evaluations: tuple[tuple[str, str], ...] = ()
    peer: bool = False


_CORRUPTED = (
    *((f"under {name.upper()}", f"--corrupt {name}") for name in ("rnd", "cfo", "ni")),
    ("with nothing from the hips down", "--corrupt legs"),
)
_DEFAULTS = {
    "nw-ucla": Experiment("NW-UCLA", seeds=3, evaluations=_CORRUPTED),
    "msr": Experiment("MSR Action3D", data="msr", seeds=3),
    "jhmdb": Experiment("JHMDB", data="jhmdb", seeds=3),
    "utkinect": Experiment("UTKinect's cut clips", data="utkinect", seeds=3),
    "penn-action": Experiment("Penn Action", data="penn_action", seeds=3),
    "sbu": Experiment("SBU's first fold", data="sbu", seeds=3),
    "msr-few": Experiment("MSR Action3D, 5 clips a class", data="msr-few", seeds=3),
    "jhmdb-few": Experiment("JHMDB split 1, 5 clips a class", data="jhmdb1-few", seeds=3),
}
_BEST = {
    f"{name}-best": own._replace(title=f"{own.title}, best recipe", flags="--recipe best", evaluations=())
    for name, own in _DEFAULTS.items()
    if name in ("nw-ucla", "msr", "jhmdb", "utkinect")
}
_PEERS = {
    f"{name}-minirocket": own._replace(title=f"{own.title}, MiniRocket", evaluations=(), peer=True)
    for name, own in _DEFAULTS.items()
}
_MODELS = {
    "one": Experiment("One ASTM-Net", ONE),
    "no-a": Experiment("ASTM-Net without A", f"{ONE} --set graph_parts=BC"),
    "no-b": Experiment("ASTM-Net without B", f"{ONE} --set graph_parts=AC"),
    "no-c": Experiment("ASTM-Net without C", f"{ONE} --set graph_parts=AB"),
    "stgcn": Experiment("ST-GCN", f"{ONE} --model stgcn"),
    "agcn": Experiment("AGCN", f"{ONE} --model agcn"),
    "ctrgcn": Experiment("CTR-GCN", f"{ONE} --model ctrgcn"),
    "stgcnpp": Experiment("ST-GCN++", f"{ONE} --model stgcnpp"),
    "mb-agcn": Experiment("MB-AGCN", "--model mb-agcn"),
    "ems-agcn": Experiment("EMS-AGCN", "--model ems-agcn"),
    "streams": Experiment(
        "ASTM-Net, four streams (ALLs)",
        f"--streams {','.join(STREAMS)}",
        evaluations=(("ASTM-Net, joint and bone (NBs)", "--members joint,bone"),),
    ),
}
GROUPS = {"defaults": _DEFAULTS, "best": _BEST, "minirocket": _PEERS, "models": _MODELS}
EXPERIMENTS = _DEFAULTS | _BEST | _PEERS | _MODELS


def run_module(*arguments: object, threads: int, checkout: Path | None = None) -> tuple[str, Row]:
    """The output of `python -m ...`, which finds the code in `checkout` first, and its seconds."""
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = {"OMP_NUM_THREADS": str(threads)} | dict(os.environ)
    with tempfile.TemporaryFile("w+") as output:
        began = time.monotonic()
        # Its warnings are passed on, since one may say that a slower path ran.
        process = subprocess.Popen(command, stdout=output, env=environment, cwd=checkout)
        _, status, usage = os.wait4(process.pid, 0)  # only this tells one child's processor time
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise RuntimeError(f"{shlex.join(command)} failed")
        seconds = {"seconds": time.monotonic() - began, "cpu_seconds": usage.ru_utime + usage.ru_stime}
        output.seek(0)
        return output.read(), {key: round(value, 1) for key, value in seconds.items()}


def train_flags(name: str, extra: str) -> str:
    return " ".join(filter(None, [extra, EXPERIMENTS[name].flags]))


def run_experiment(name: str, seed: int, data: Path, options: argparse.Namespace) -> list[Row]:
    experiment, flags = EXPERIMENTS[name], train_flags(name, options.flags)
    threads = max((os.cpu_count() or 1) // options.jobs, 1)
    shared = {"experiment": name, "seed": seed, "train": flags, "jobs": options.jobs}
    shared["checkout"] = checkout = str(options.checkout or "")
    astm_fast = partial(run_module, "astm_fast", threads=threads, checkout=options.checkout)

    def row(title: str, evaluate: str, test: Row) -> Row:
        top1 = {"top1": test["top1"], "duplicate_free": test["duplicate_free"]["top1"]}
        return {"title": title, "evaluate": evaluate, **top1, **shared}

    if experiment.peer:
        output, seconds = run_module("benchmarks.minirocket", data, "--seed", seed, threads=threads)
        shared |= seconds | {"device": "cpu", "dtype": "float32"}
        return [row(experiment.title, "", json.loads(output))]

    # A folder for each set of flags, with a run for each seed: what `astm-fast compare` takes.
    digest = hashlib.sha256((flags + checkout).encode()).hexdigest()[:6]
    run = options.runs.resolve() / f"{name}-{digest}" / f"seed{seed}"
    _, seconds = astm_fast(
        "train", data.resolve(), *shlex.split(flags), "--out", run, "--seed", seed, "--resume"
    )
    scores, record = (json.loads((run / file).read_text()) for file in ("scores.json", "run.json"))
    shared |= seconds | {key: record[key] for key in ("device", "dtype", "threads", "versions")}
    test = scores["test"]
    rows = [row(experiment.title, "", test)]
    for member, own in test["members"].items() if len(test["members"]) > 1 else ():
        title = f"{experiment.title}: {member}"
        rows.append(row(title, f"--members {member}", own))
    for title, evaluate in experiment.evaluations:
        output, _ = astm_fast("evaluate", run, "--json", *shlex.split(evaluate))
        rows.append(row(title, evaluate, json.loads(output)))
    return rows


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _percent(rows: list[Row], key: str) -> str:
    values = [100 * row[key] for row in rows]
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread}"


def table(rows: list[Row]) -> str:
    """Markdown: the mean and standard deviation over seeds, in percent."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in sorted(rows, key=lambda row: list(EXPERIMENTS).index(row["experiment"])):
        groups.setdefault(
            tuple(row[key] for key in ("title", "train", "evaluate", "device", "dtype", "checkout")), []
        ).append(row)
    lines = [
        "| experiment | `train` | `evaluate` | seeds | top-1 | duplicate-free | seconds | CPU s | run on |",
        "|---|---|---|--:|--:|--:|--:|--:|---|",
    ]
    for (title, train, evaluate, device, dtype, checkout), group in groups.items():
        scores = [_percent(group, key) for key in ("top1", "duplicate_free")]
        cells = [
            title,
            train and f"`{train}`",
            evaluate and f"`{evaluate}`",
            str(len(group)),
            *scores,
            *(f"{statistics.median(row[key] for row in group):.0f}" for key in ("seconds", "cpu_seconds")),
            ", ".join(filter(None, [device, dtype, checkout])),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("root", nargs="?", type=Path, help="a folder of data sets")
    parser.add_argument("--seeds", type=int, help="so many seeds, in place of each experiment's own number")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    known = ", ".join([*GROUPS, *EXPERIMENTS])
    parser.add_argument("--only", default="defaults,best,models", help=f"some of {known}")
    parser.add_argument("--checkout", type=Path, help="train with the built code in this folder, to compare")
    parser.add_argument("--flags", default="", help="further flags for every `train`")
    parser.add_argument("--runs", type=Path, default=Path("runs/experiments"), help="where the runs go")
    parser.add_argument(
        "--results", type=Path, default=Path("runs/experiments.jsonl"), help="a line for each row"
    )
    options = parser.parse_args(arguments)
    names = list(dict.fromkeys(name for word in options.only.split(",") for name in GROUPS.get(word, [word])))
    if unknown := set(names) - EXPERIMENTS.keys():
        parser.error(f"unknown experiments {sorted(unknown)}; choose from {known}")

    rows = [row for row in read_rows(options.results) if row["checkout"] == str(options.checkout or "")]
    done = {(row["experiment"], row["train"], row["seed"]) for row in rows}
    wanted = [(name, seed) for name in names for seed in range(options.seeds or EXPERIMENTS[name].seeds)]
    # Seed by seed, so that a sweep that is cut short still has every experiment once.
    waiting = [
        (name, seed, folder_of(EXPERIMENTS[name].data, seed, options.root, options.runs / "data"))
        for name, seed in sorted(wanted, key=lambda job: job[1])
        if options.root and (name, train_flags(name, options.flags), seed) not in done
    ]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    failures = 0
    pool = ThreadPoolExecutor(options.jobs)
    try:
        for future in as_completed([pool.submit(run_experiment, *job, options) for job in waiting]):
            if error := future.exception():
                failures += 1
                print(error, file=sys.stderr)
                continue
            rows = future.result()
            with options.results.open("a") as file:
                file.write("".join(json.dumps(row) + "\n" for row in rows))
            print("{title}, seed {seed}: {top1:.1%} after {seconds} s".format(**rows[0]), file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    print(table(read_rows(options.results)))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
