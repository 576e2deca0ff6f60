"""Finding actions in uncut test recordings: timelines, counts, live events, and their speed.

    python -m benchmarks.recordings DATA/utkinect runs/utkinect

DATA/precog and DATA/repcount work too, each with a WORK folder of its own. RepCount has no split, so the
recordings at the even places of its sorted names train, and the others test.

It trains with the default settings, on the recordings ("frames") and, for UTKinect, on the clips cut from
them ("clips"). A run that is finished already, in WORK/<kind>/seed<N>, is only scored.
"""

import argparse
import shutil
import statistics
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import astm_fast
from astm_fast.data import Clip
from astm_fast.evaluation.segment_metrics import Timelines, match, score_timelines
from astm_fast.inference import Event, Recognizer, Segment
from astm_fast.training import Evaluator, Run
from benchmarks.data_sets import folder_of

# A live event counts only if it is reported within so many frames of the action's end.
DEADLINE = 20
# The recordings are repeated to these lengths for the timing.
_TIMED_FRAMES = {"frames": (20_000, 200_000), "clips": (1_000, 10_000)}


def live_events(recognizer: Recognizer, clip: Clip) -> list[Event]:
    stream, events = recognizer.stream(together=True, scored=clip.scored), []
    for poses in clip.points.swapaxes(0, 1):
        stream.push(poses)
        events += stream.events
    return events + stream.close()


def live_scores(recordings: list[tuple[list[Segment], list[Event]]]) -> dict[str, float]:
    """F1 at IoU 0.5, and the right actions' median frames from their true start and end to the reports.

    An end that comes too late, after the true end or after its own, is wrong, and its action is missed.
    """
    delays, total = [], 0
    for true, events in recordings:
        starts, ends = events[::2], events[1::2]
        found = [Segment(ended.start, ended.end, ended.label, ended.confidence) for ended in ends]
        total += len(true) + len(found)
        for started, ended, partner in zip(starts, ends, match(true, found, 0.5), strict=True):
            if partner is not None and ended.frame + 1 - min(true[partner].end, ended.end) <= DEADLINE:
                delays.append((started.frame + 1 - true[partner].start, ended.frame + 1 - true[partner].end))
    start_delay, end_delay = np.median(delays, axis=0).tolist()
    return {"live F1": 2 * len(delays) / total, "start delay": start_delay, "end delay": end_delay}


def unnamed(timelines: Timelines) -> Timelines:
    """With one class for all actions, which leaves only their starts and ends to be right."""
    true, found = ([replace(action, label="") for action in own] for own in (timelines.true, timelines.found))
    return timelines._replace(true=true, found=found)


def score(run: Path, data: Path) -> dict[str, float]:
    evaluator, recognizer = Evaluator(run, data, device="cpu"), Recognizer.load(run)
    timelines = evaluator.timelines().timelines
    summary = score_timelines(timelines)
    scores = {"frames right": summary["frame_accuracy"], "mAP@0.5": summary["map"]["0.5"]}
    scores |= {f"F1@{iou}": value for iou, value in summary["f1"].items()}
    scores["F1@0.5 of any class"] = score_timelines([unnamed(one) for one in timelines])["f1"]["0.5"]
    scores["count error"] = summary["count_error"]
    events = [live_events(recognizer, evaluator.store[i]) for i in evaluator.indices]
    return scores | live_scores([(one.true, own) for one, own in zip(timelines, events, strict=True)])


def in_halves(recordings: Path, folder: Path) -> Path:
    """A copy of RepCount's `recordings` in `folder`, with a training and a test half."""
    paths = sorted(recordings.glob("*.npy"))
    header, *rows = (recordings / "annotations.csv").read_text(encoding="utf-8").splitlines()
    for split, half in {"train": paths[::2], "test": paths[1::2]}.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        names = {Path(shutil.copy2(path, folder / split)).name for path in half}
        own = [row for row in rows if row.partition(",")[0] in names]
        (folder / split / "annotations.csv").write_text("\n".join([header, *own]), encoding="utf-8")
    return folder


def frames_a_second(run: Path, data: Path, frames: int) -> float:
    """Of `timeline` on an array: the best of three calls."""
    recognizer = Recognizer.load(run)
    points = np.concatenate([np.load(path) for path in sorted(data.glob("test/*.npy"))])
    points = points.take(np.arange(frames), axis=0, mode="wrap")
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        actions = recognizer.timeline(points)
        seconds.append(time.perf_counter() - start)
        assert len(actions) > frames / 150 and actions[-1].end > frames - 500, "the timeline is not whole"
    return frames / min(seconds)


def trained(kind: str, seed: int, data: Path, work: Path) -> Path:
    run = work / kind / f"seed{seed}"
    if not (Run(run).exists() and Run(run).scores()):
        source = data if kind == "frames" else folder_of("utkinect", seed, data.parent, work)
        start = time.perf_counter()
        astm_fast.train(source, run, seed=seed, quiet=True, overwrite=True)
        print(f"{kind}, seed {seed}: trained in {time.perf_counter() - start:.0f} s")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--kinds", nargs="+", choices=list(_TIMED_FRAMES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", choices=["scores", "speed"])
    arguments = parser.parse_args()
    kinds = arguments.kinds or (list(_TIMED_FRAMES) if arguments.data.name == "utkinect" else ["frames"])
    if (recordings := arguments.data / "recordings").is_dir():
        arguments.data = in_halves(recordings, arguments.work / "data")
    for kind in kinds:
        runs = [trained(kind, seed, arguments.data, arguments.work) for seed in arguments.seeds]
        if arguments.only != "speed":
            scores = [score(run, arguments.data) for run in runs]
            for name in scores[0]:
                values = [it[name] for it in scores]
                each = ", ".join(f"{value:.3f}" for value in values)
                print(f"{kind}, {name}: {statistics.mean(values):.3f} ({each})", flush=True)
        if arguments.only != "scores":
            for frames in _TIMED_FRAMES[kind]:
                speed = frames_a_second(runs[0], arguments.data, frames)
                print(f"{kind}, timeline of {frames:,} frames: {speed:,.0f} frames a second", flush=True)


if __name__ == "__main__":
    main()
