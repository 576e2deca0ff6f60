"""The repetitions in a whole recording."""

from dataclasses import replace
from typing import Any

import numpy as np

from astm_fast.data import Clip
from astm_fast.data.readers.errors import naming
from astm_fast.inference.sources import name_of, read_source
from astm_fast.layouts import LayoutLike
from astm_fast.repetitions.finder import Repetition, RepetitionFinder
from astm_fast.repetitions.labels import RunLike, open_run, with_labels
from astm_fast.repetitions.postures import main_joints


def find_repetitions(
    source: Any,
    *,
    run: RunLike | None = None,
    everyone: bool = False,
    fps: float | None = None,
    format: str | None = None,
    layout: LayoutLike | None = None,
    scored: bool | None = None,
) -> list[Repetition]:
    """The repetitions of any exercise in a recording. It needs no training.

    Args:
        source: a `Clip`, the path of a keypoint file or a video, or points (T, V, C) or (M, T, V, C).
        run: a `Recognizer`, or the path of a run or an export, to label each repetition.
        everyone: give each person's repetitions. By default only those of whoever exercises longest.
        fps: the frame rate, in place of the file's own.
        format: the file's format, in place of detection.
        layout: the skeleton, if the source does not show it. Joints with no known layout are counted too.
        scored: whether the third of three channels is a confidence, if the source does not show it.

    Returns:
        `Repetition`s, by their start. Frames are the file's own numbers.

    Raises:
        ValueError: the source cannot be read, shows nobody, or does not fit the `run`.

    Example:
        >>> len(find_repetitions("squats.npy"))
        5
    """
    if recognizer := open_run(run):
        clip = recognizer.read(source, layout=layout, scored=scored, fps=fps, format=format)
        clip = replace(clip, fps=clip.fps or recognizer.checkpoint.frame_rate)
    else:
        clip = read_source(source, layout, scored=scored, fps=fps, format=format)
    with naming(name_of(source, clip)):
        people = [_of_one(poses, clip) for poses in main_joints(clip)]
    longest = np.argmax([sum(one.end - one.start for one in theirs) for theirs in people])
    found = []
    for person in range(len(people)) if everyone else [int(longest)]:
        theirs = people[person]
        if recognizer:
            alone = Clip(clip.points[person, None], clip.layout, clip.scored, clip.name, fps=clip.fps)
            theirs = with_labels(recognizer, theirs, alone)
        found += [_in_file_terms(one, clip, person) for one in theirs]
    return sorted(found, key=lambda one: one.start)


def _of_one(poses: np.ndarray, clip: Clip) -> list[Repetition]:
    finder = RepetitionFinder(clip.layout, clip.fps, live=False)
    return finder.add(poses) + finder.close()


def _in_file_terms(repetition: Repetition, clip: Clip, person: int) -> Repetition:
    start, end = repetition.start, repetition.end
    return replace(
        repetition,
        start=clip.frame_number(start),
        end=clip.frame_number(end),
        start_seconds=clip.seconds(start),
        end_seconds=clip.seconds(end),
        person=person,
        person_id=clip.person_id(person, start),
    )
