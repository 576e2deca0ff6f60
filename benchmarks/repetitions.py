"""How well and how fast repetitions are counted, in files and live.

    python -m benchmarks.repetitions FOLDER

FOLDER holds `counts.csv`, with the columns `file` and `count`, and those files in `recordings/`, beside an
`annotations.csv` with each repetition's `file`, `start` and `end`. The numbers in `astm_fast/repetitions`
were chosen on the RepCount recordings at the even places of the sorted names.
"""

import argparse
import csv
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from astm_fast.data import Clip, as_clip
from astm_fast.evaluation.segment_metrics import match
from astm_fast.inference.segments import Segment
from astm_fast.repetitions import Repetition, RepetitionCounter, find_repetitions
from astm_fast.repetitions.finder import USUAL_FPS, RepetitionFinder
from astm_fast.repetitions.postures import main_joints


def as_if_live(clip: Clip) -> list[Repetition]:
    """The decisions of a live counter, which do not depend on how many frames it is given at a time."""
    finder = RepetitionFinder(clip.layout, clip.fps, live=True)
    return finder.add(main_joints(clip)[0]) + finder.close()


def frame_by_frame(clip: Clip) -> list[Repetition]:
    counter = RepetitionCounter(fps=clip.fps, layout=clip.layout, scored=clip.scored)
    return [one for pose in clip.points[0] for one in counter.push(pose)] + counter.close()


def f1(true: list[list[Segment]], found: list[list[Repetition]], iou: float, every: int) -> float:
    segments = [[Segment(one.start * every, one.end * every, "") for one in theirs] for theirs in found]
    matches = [index for pair in zip(true, segments, strict=True) for index in match(*pair, iou)]
    return 2 * sum(index is not None for index in matches) / (len(matches) + sum(map(len, true)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--push", action="store_true", help="live, push each frame alone, which takes a minute"
    )
    parser.add_argument(
        "--every", type=int, default=1, help="keep every so many frames, as a slow camera does"
    )
    options = parser.parse_args()
    with (options.folder / "counts.csv").open(encoding="utf-8") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["file"])
    spans: dict[str, list[Segment]] = {row["file"]: [] for row in rows}
    with (options.folder / "recordings" / "annotations.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            spans[row["file"]].append(Segment(int(row["start"]), int(row["end"]), ""))
    clips = [as_clip(options.folder / "recordings" / row["file"]) for row in rows]
    clips = [
        replace(clip, points=clip.points[:, :: options.every], fps=USUAL_FPS / options.every)
        for clip in clips
    ]
    truth, frames = np.array([int(row["count"]) for row in rows]), sum(clip.points.shape[1] for clip in clips)

    print("| | recordings | within one | exact | mean relative error | F1 at 0.25 | F1 at 0.5 |")
    print("|---|---|--:|--:|--:|--:|--:|")
    notes = []
    for name, count in {
        "files": find_repetitions,
        "live": frame_by_frame if options.push else as_if_live,
    }.items():
        started = time.process_time()
        found = [count(clip) for clip in clips]
        notes.append(f"{name}: {frames / (time.process_time() - started):,.0f} frames a second of CPU time")
        errors = np.abs([len(theirs) for theirs in found] - truth)
        for half, chosen in {"even": np.s_[::2], "odd": np.s_[1::2], "all": np.s_[:]}.items():
            wrong, relative = errors[chosen], (errors / truth.clip(min=1))[chosen].mean()
            within_one, exact = np.mean(wrong <= 1), np.mean(wrong == 0)
            true = list(spans.values())[chosen]
            loose, strict = (f1(true, found[chosen], iou, options.every) for iou in (0.25, 0.5))
            counts = f"{within_one:.0%} | {exact:.0%} | {relative:.3f}"
            print(f"| {name} | {half} | {counts} | {loose:.2f} | {strict:.2f} |")
    delays = np.array(
        [(one.frame + 1 - one.end) / (one.end - one.start) for theirs in found for one in theirs]
    )
    print("", *notes[: 1 + options.push], sep="\n")
    print(f"live: {np.mean(delays <= 0.5):.0%} within half a period, median {np.median(delays):.2f}")


if __name__ == "__main__":
    main()
