"""Writes the synthetic files that the guides use, into the current folder.

clips/<class>/<person>_<take>.csv    cut clips of four actions, by six made-up people
bows/                                three clips of a fifth action
recordings/                          uncut recordings of eight actions, and their annotations.csv
new.csv, workout.csv, squats.csv     one more clip, one more recording, and a set of squats
"""

from pathlib import Path

import numpy as np

from astm_fast.data import synthetic
from astm_fast.layouts import get_layout

PEOPLE = ("ana", "ben", "cai", "dee", "eli", "fay")
CLASSES = ("clap", "kick", "squat", "wave")
FPS = 30


def write_csv(path: Path, points: np.ndarray) -> None:
    """A row for each frame of `points` (T, V, 3), with its time."""
    names = [f"{joint}_{axis}" for joint in get_layout("kinect20").joints for axis in "xyz"]
    rows = np.column_stack([np.arange(len(points)) / FPS, points.reshape(len(points), -1)])
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, fmt="%.3f", delimiter=",", header=",".join(["time", *names]), comments="")


def squats(seconds: float = 8) -> np.ndarray:
    """The points (T, V, 3) of someone who stands for a second, squats every 1.5 seconds, and stands again."""
    times = np.arange(round(seconds * FPS)) / FPS
    depth = (1 - np.cos(2 * np.pi * np.clip(times - 1, 0, seconds - 2) / 1.5)) / 2
    pose = synthetic._ACTIONS["squat"](2 * depth - 1, depth)
    return synthetic._move(pose, times, np.random.default_rng(4), np.zeros_like(times), planted=True)


def main() -> None:
    for clip in synthetic.synthetic_clips(train=13, test=0):
        person, take = divmod(int(clip.name[-3:]), 2)
        if person == len(PEOPLE):
            if clip.label == "wave":
                write_csv(Path("new.csv"), clip.points[0])
        elif clip.label in CLASSES:
            write_csv(Path("clips", clip.label, f"{PEOPLE[person]}_{take}.csv"), clip.points[0])
        elif clip.label == "bow" and person < 3 and not take:
            write_csv(Path("bows", f"{PEOPLE[person]}.csv"), clip.points[0])

    recordings = synthetic.synthetic_recordings(train=len(PEOPLE), test=1)
    rows = ["file,start_frame,end_frame,label"]
    for person, clip, annotation in zip(PEOPLE, recordings, recordings.annotations, strict=False):
        write_csv(Path("recordings", f"{person}.csv"), clip.points[0])
        rows += [f"{person}.csv,{start},{end},{label}" for start, end, label in annotation.actions]
    Path("recordings", "annotations.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")
    write_csv(Path("workout.csv"), recordings[len(PEOPLE)].points[0])
    write_csv(Path("squats.csv"), squats())


if __name__ == "__main__":
    main()
